"""The pytest flag `--ipu-fallback`. Without the flag this plugin does nothing."""

from __future__ import annotations

from typing import Any

from ipu_optim.backend import install


def pytest_addoption(parser: Any) -> None:
    parser.addoption(
        "--ipu-fallback",
        action="store_true",
        help="import ipu_optim's CPU fallback as tensorflow.python.ipu, unless Graphcore's SDK is in use",
    )


def pytest_load_initial_conftests(early_config: Any) -> None:
    if early_config.known_args_namespace.ipu_fallback:  # This early, so that conftest.py can import it too.
        install()


def pytest_configure(config: Any) -> None:
    if config.getoption("ipu_fallback"):
        install()
