import collections
import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import hypothesis
import pytest

from tests.shared import FULL, private_network

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")
gc.set_threshold(100_000)  # Tracing makes millions of objects, and each full collection walks all of TensorFlow.


def pytest_collection_modifyitems(config, items):
    """Let the cases of a test take turns at the two modes. sdk-like takes the turns that current does not.

    So each test meets both modes in each environment, and each of its cases meets both in CI.
    """
    import tensorflow as tf

    if FULL or config.option.keyword or any("::" in argument for argument in config.args):
        return
    modes = ("function", "graph") if tf.__version__.startswith("2.6.") else ("graph", "function")
    tests = collections.defaultdict(lambda: collections.defaultdict(dict))
    for item in items:
        mode = item.callspec.params.get("mode") if hasattr(item, "callspec") else None
        if isinstance(mode, str) and mode in modes:
            case = item.callspec.id.replace(mode, "", 1)
            tests[item.path, item.originalname][case][mode] = item
    pairs = [[case for case in cases.values() if len(case) == 2] for cases in tests.values()]
    left_out = {case[modes[turn % 2]] for cases in pairs if len(cases) > 1 for turn, case in enumerate(cases)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True)
def unconfigured_system():
    from ipu_optim import ipu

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
