import gc
import multiprocessing
import os
import subprocess
import sys

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import hypothesis
import pytest

from tests import short_suite
from tests.shared import private_network

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")
gc.set_threshold(100_000)  # Tracing makes millions of objects, and each full collection walks all of TensorFlow.


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in short_suite.select(items):
        item.add_marker("short")


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Keras collects garbage at the start of each run of the trainer. Spare it the walk over all of TensorFlow."""
    from ipu_optim import _compat

    _compat.watch_owners()
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def declared_processes(request):
    """Another Python takes seconds to import TensorFlow, so a test that starts one must stay out of the short suite."""

    def refuse(*_):
        pytest.fail("This test starts another Python. Give it @pytest.mark.processes.")

    def checked(self, args, *others, start=subprocess.Popen.__init__, **options):
        return refuse() if sys.executable in args else start(self, args, *others, **options)

    with pytest.MonkeyPatch.context() as patch:
        if not (request.node.get_closest_marker("processes") or request.node.get_closest_marker("slow")):
            patch.setattr(subprocess.Popen, "__init__", checked)
            patch.setattr(multiprocessing.process.BaseProcess, "start", refuse)
        yield


@pytest.fixture(autouse=True)
def unconfigured_system():
    from ipu_optim import ipu
    from ipu_optim.cpu._engine import program, system

    # Configuring binds the programs of every living graph again, which takes time and defines new functions.
    program._graphs.clear()
    system.state.generators, system.state.identical_replicas = {}, False
    ipu.config.reset_ipu_configuration()


@pytest.fixture(autouse=True, scope="session")
def checked_passes():
    """Whatever a pass of the fallback returns, in any test, must be a well-formed library."""
    from tests import well_formed

    with well_formed.checking_passes():
        yield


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
def no_compile_check(monkeypatch):
    """For a program that no IPU would compile, such as one in bfloat16 or one that calls back into Python."""
    monkeypatch.setenv("IPU_OPTIM_COMPILE_CHECK", "off")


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
