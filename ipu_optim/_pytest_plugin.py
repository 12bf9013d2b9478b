"""The pytest flags `--ipu-fallback` and `--ipu-arithmetic`. Without them this plugin does nothing."""

from __future__ import annotations

from typing import Any

import pytest

from ipu_optim.backend import choice, install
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
    if config.getoption("ipu_fallback") or config.getoption("ipu_arithmetic"):
        install()
    if config.getoption("ipu_arithmetic"):
        from ipu_optim.cpu import hooks

        patch = pytest.MonkeyPatch()
        patch.setenv(hooks.ARITHMETIC_VARIABLE, "ipu")
        config.add_cleanup(patch.undo)
        if choice().is_sdk:
            config.issue_config_time_warning(IpuWarning(hooks.ARITHMETIC_IS_NOT_FOR_THE_SDK), stacklevel=2)
