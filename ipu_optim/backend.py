"""Chooses between Graphcore's SDK and the CPU fallback.

This is the only importer of Graphcore's modules. It imports TensorFlow only when first asked to choose.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any, NamedTuple

from ipu_optim.errors import BackendError, ConfigError, suggest

SDK = "tensorflow.python.ipu"
_VARIABLE = "IPU_OPTIM_BACKEND"
_NAMES = ("ipu", "ipu_model", "cpu")


class Choice(NamedTuple):
    api: ModuleType
    is_sdk: bool
    reason: str


@functools.lru_cache(maxsize=None)
def choice() -> Choice:
    """Decide, once per process, which IPU API is in use."""
    forced = os.environ.get(_VARIABLE, "").strip().lower()
    if forced and forced not in _NAMES:
        raise ConfigError(f"{_VARIABLE} is {forced!r}: choose one of {', '.join(_NAMES)}.{suggest(forced, _NAMES)}")
    if forced == "cpu":
        return Choice(_fallback(), False, f"{_VARIABLE} is cpu")
    try:
        importlib.import_module("tensorflow")
    except ImportError as error:
        if "libpop" not in str(error):
            raise
        raise BackendError("Graphcore's TensorFlow cannot find Poplar. Source the SDK's enable script.") from error
    if SDK not in sys.modules and importlib.util.find_spec(SDK) is None:
        if forced:
            raise BackendError(
                f"{_VARIABLE}={forced} needs Graphcore's TensorFlow, and this one has no {SDK}. "
                f"Install the Poplar SDK's wheel, or unset {_VARIABLE} to use the CPU fallback."
            )
        return Choice(_fallback(), False, f"this TensorFlow has no {SDK}")
    try:
        sdk = importlib.import_module(SDK)
    except ImportError as error:
        raise BackendError(
            f"Graphcore's TensorFlow is installed but does not load ({error}). Source the Poplar SDK's "
            f"enable script, or set {_VARIABLE}=cpu to use the CPU fallback."
        ) from error
    if forced and forced != _sdk_name(sdk):
        fix = "Add --use_ipu_model to" if forced == "ipu_model" else "Remove --use_ipu_model from"
        raise BackendError(f"{_VARIABLE}={forced}, but the SDK is set up otherwise. {fix} TF_POPLAR_FLAGS.")
    return Choice(sdk, True, f"{_VARIABLE} is {forced}" if forced else f"this TensorFlow has {SDK}")


def _fallback() -> ModuleType:
    from ipu_optim.cpu import hooks

    return hooks.api()


def _sdk_name(sdk: ModuleType) -> str:
    return "ipu_model" if sdk.utils.running_on_ipu_model() else "ipu"


def api() -> Any:
    return choice().api


def backend() -> str:
    """Return `"ipu"`, `"ipu_model"` (the SDK's emulator) or `"cpu"` (the fallback).

    The environment variable `IPU_OPTIM_BACKEND` forces one. One that cannot be had is an error.
    """
    return _sdk_name(api()) if choice().is_sdk else "cpu"


def install() -> None:
    """Make `tensorflow.python.ipu` and `keras.ipu` importable, as the CPU fallback. With the SDK it does nothing."""
    if not choice().is_sdk:
        from ipu_optim.cpu import hooks

        hooks.install(SDK)
