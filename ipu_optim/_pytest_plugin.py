"""The pytest plugin: the flags `--ipu-fallback` and `--ipu-arithmetic`, a fixture and a marker.

In a run that uses none of them, it does not even import TensorFlow.
"""

from __future__ import annotations

import contextlib
import copy
from typing import Any, Callable, Iterator

import pytest

from ipu_optim.backend import api, backend, choice, install
from ipu_optim.errors import IpuWarning


def pytest_addoption(parser: Any) -> None:
    parser.addoption(
        "--ipu-fallback",
        action="store_true",
        help="import ipu_optim's CPU fallback as tensorflow.python.ipu, unless Graphcore's SDK is in use",
    )
    parser.addoption(
        "--ipu-arithmetic",
        action="store_true",
        help="as --ipu-fallback, and compute float16 as an IPU does, whatever IPU_OPTIM_ARITHMETIC says",
    )


def pytest_load_initial_conftests(early_config: Any) -> None:
    options = early_config.known_args_namespace
    if options.ipu_fallback or options.ipu_arithmetic:  # This early, so that conftest.py can import it too.
        install()


def pytest_configure(config: Any) -> None:
    config.addinivalue_line("markers", "ipu_hardware: needs real IPUs, and is skipped on the fallback and the emulator")
    if config.getoption("ipu_fallback") or config.getoption("ipu_arithmetic"):
        install()
        if not choice().is_sdk:
            config.pluginmanager.register(_Isolation())
    if config.getoption("ipu_arithmetic"):
        from ipu_optim.cpu import hooks

        patch = pytest.MonkeyPatch()
        patch.setenv(hooks.ARITHMETIC_VARIABLE, "ipu")
        config.add_cleanup(patch.undo)
        if choice().is_sdk:
            config.issue_config_time_warning(IpuWarning(hooks.ARITHMETIC_IS_NOT_FOR_THE_SDK), stacklevel=2)


def pytest_collection_modifyitems(items: list[Any]) -> None:
    for item in items:
        if item.get_closest_marker("ipu_hardware") and backend() != "ipu":
            item.add_marker(pytest.mark.skip(reason=f"needs real IPUs, and the backend is {backend()}"))


@pytest.fixture
def ipu_strategy() -> Iterator[Callable[..., Any]]:
    """A function that configures so many IPUs, and enters and returns an `IPUStrategy` for the rest of the test.

    Its second argument is an `IPUConfig` with any other settings. With no number, that says how many, or it is one.
    """
    with contextlib.ExitStack() as scopes:

        def on(ipus: int | None = None, config: Any = None) -> Any:
            scopes.close()
            config = copy.deepcopy(config) or api().config.IPUConfig()
            if ipus is not None or not (config.auto_select_ipus or config.select_ipus):
                config.auto_select_ipus = 1 if ipus is None else ipus
            config.configure_ipu_system()
            strategy = api().ipu_strategy.IPUStrategy()
            scopes.enter_context(strategy.scope())
            return strategy

        yield on


class _Isolation:
    """Starts each test from the system that its own modules and wider fixtures have set up, and from nothing else."""

    def __init__(self) -> None:
        from ipu_optim.cpu import hooks

        self._hooks, self._first = hooks, hooks.system_setup()
        self._by_collector: dict[Any, Any] = {}
        self._by_fixture: dict[Any, Any] = {}

    @contextlib.contextmanager
    def _noting(self, setups: dict[Any, Any], key: Any) -> Iterator[None]:
        before = self._hooks.system_setup()
        yield
        if self._hooks.system_setup().changes != before.changes:
            setups[key] = self._hooks.system_setup()

    def _imported_for(self, node: Any) -> list[Any]:
        return [self._by_collector[each] for each in node.listchain() if each in self._by_collector]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        self._first = self._hooks.system_setup()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: Any) -> Iterator[None]:
        """A module may configure the system as it is imported."""
        self._hooks.restore_system([self._first, *self._imported_for(collector)][-1])
        with self._noting(self._by_collector, collector):
            yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Iterator[None]:
        with self._noting({} if fixturedef.scope == "function" else self._by_fixture, fixturedef):
            yield

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._by_fixture.pop(fixturedef, None)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: Any) -> None:
        """The last to be set up counts. What the test would also get if it ran alone comes after the rest."""
        asked = [setup for each, setup in self._by_fixture.items() if each.argname in getattr(item, "fixturenames", ())]
        self._hooks.restore_system([self._first, *self._by_fixture.values(), *self._imported_for(item), *asked][-1])
