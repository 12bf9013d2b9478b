import collections
import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import hypothesis
import pytest

from tests.shared import private_network

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")
gc.set_threshold(100_000)  # Tracing makes millions of objects, and each full collection walks all of TensorFlow.

NEVER_HALVED = ("pipelined_keras", "released")
"""What differs most between the environments."""


def pytest_collection_modifyitems(config, items):
    """With `IPU_OPTIM_TEST_HALF` at 0 or 1, deal out the cases of each test, and keep one of the two hands."""
    half = os.environ.get("IPU_OPTIM_TEST_HALF")
    if not half:
        return
    tests = collections.defaultdict(list)
    for item in items:
        may_skip = item.get_closest_marker("skipif")  # The other environment might not run its hand.
        if not may_skip and item.path.parent.name not in NEVER_HALVED:
            tests[item.path, item.originalname].append(item)
    # By the name and the parity of the bits: plain turns would give one hand all of graph mode.
    others = {
        case
        for (_, name), cases in tests.items()
        for i, case in enumerate(cases)
        if len(cases) > 1 and (len(name) + bin(i).count("1")) % 2 != int(half)
    }
    config.hook.pytest_deselected(items=list(others))
    items[:] = [item for item in items if item not in others]


@pytest.fixture(autouse=True)
def unconfigured_system():
    from ipu_optim import ipu
    from ipu_optim.cpu._engine import program

    program._graphs.clear()  # Those of earlier tests await the garbage collector, and would be bound again and again.
    ipu.config.reset_ipu_configuration()


@pytest.fixture(params=["graph", "function"])
def mode(request):
    """A Session on a graph, or eager mode with tf.function."""
    return request.param


@pytest.fixture(params=["branch", "selection"])
def skipping(request, monkeypatch):
    """The fallback skips an update as it does by default, or as an IPU does."""
    from ipu_optim.targets.fallback import Fallback

    monkeypatch.setattr(Fallback, "skips_by_selection", request.param == "selection")


@pytest.fixture
def scratch_registry(monkeypatch):
    """Lets a test register optimizers without leaving them behind."""
    import ipu_optim
    from ipu_optim.spec import catalog

    ipu_optim.available()
    monkeypatch.setattr(catalog, "_algorithms", dict(catalog._algorithms))


@pytest.fixture
def network():
    """The start of a command line. Programs that are run with it share a network that has only loopback."""
    with private_network() as prefix:
        yield prefix
