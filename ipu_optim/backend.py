"""Chooses between Graphcore's SDK and the CPU fallback, and hides where they differ.

This is the only importer of Graphcore's modules. It imports TensorFlow only when first asked to choose.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
import warnings
from types import ModuleType
from typing import Any, Callable, NamedTuple

from ipu_optim.errors import BackendError, ConfigError, IpuWarning, suggest

_SDK = "tensorflow.python.ipu"
_VARIABLE = "IPU_OPTIM_BACKEND"
_NAMES = ("ipu", "ipu_model", "cpu")

_overflow_exposed = False


class Choice(NamedTuple):
    api: ModuleType
    is_sdk: bool
    reason: str


class Accumulation(NamedTuple):
    """How the gradients that reach `apply_gradients` were accumulated. None stands for unknown."""

    count: Any
    method: str | None


@functools.lru_cache(maxsize=None)
def choice() -> Choice:
    """Decide, once per process, which IPU API is in use."""
    forced = os.environ.get(_VARIABLE, "").strip().lower()
    if forced and forced not in _NAMES:
        raise ConfigError(f"{_VARIABLE} is {forced!r}: choose one of {', '.join(_NAMES)}.{suggest(forced, _NAMES)}")
    if forced == "cpu":
        return Choice(importlib.import_module("ipu_optim.cpu"), False, f"{_VARIABLE} is cpu")
    importlib.import_module("tensorflow")
    if _SDK not in sys.modules and importlib.util.find_spec(_SDK) is None:
        if forced:
            raise BackendError(
                f"{_VARIABLE}={forced} needs Graphcore's TensorFlow, and this one has no {_SDK}. "
                f"Install the Poplar SDK's wheel, or unset {_VARIABLE} to use the CPU fallback."
            )
        return Choice(importlib.import_module("ipu_optim.cpu"), False, f"this TensorFlow has no {_SDK}")
    try:
        sdk = importlib.import_module(_SDK)
    except ImportError as error:
        raise BackendError(
            f"Graphcore's TensorFlow is installed but does not load ({error}). Source the Poplar SDK's "
            f"enable script, or set {_VARIABLE}=cpu to use the CPU fallback."
        ) from error
    if forced and forced != _sdk_name(sdk):
        fix = "Add --use_ipu_model to" if forced == "ipu_model" else "Remove --use_ipu_model from"
        raise BackendError(f"{_VARIABLE}={forced}, but the SDK is set up otherwise. {fix} TF_POPLAR_FLAGS.")
    return Choice(sdk, True, f"{_VARIABLE} is {forced}" if forced else f"this TensorFlow has {_SDK}")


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
    """Make `tensorflow.python.ipu` importable, as the CPU fallback. With the SDK in use this does nothing."""
    if not choice().is_sdk:
        from ipu_optim.cpu import _alias

        _alias.install(_SDK)


def expose_overflow(config: Any) -> None:
    """Set an `IPUConfig` so that float16 overflow gives NaN, as a dynamic loss scale needs.

    By default an IPU saturates at 65504, which looks finite, and with `oflo` it stops the run.
    """
    global _overflow_exposed
    behaviour = config.floating_point_behaviour
    if behaviour.set_all:  # It would override `oflo`, so spell out the rest of what it does.
        behaviour.set_all, behaviour.inv, behaviour.div0 = False, True, True
        behaviour.esr = api().config.StochasticRoundingBehaviour.ON
    behaviour.nanoo, behaviour.oflo = True, False
    _overflow_exposed = True


def require_visible_overflow() -> None:
    """Warn if the program that is being traced runs where float16 overflow cannot be seen."""
    message = (
        "A dynamic loss scale needs to see overflow, but this IPU saturates float16 or stops at it. "
        "Call ipu_optim.expose_overflow(config) on the IPUConfig before building the program."
    )
    if not choice().is_sdk:
        _engine().markers.declare(warn_if_overflow_is_hidden=message)
        return
    try:
        behaviour = api().config.get_ipu_config()[0].floating_point_behaviour
        visible = behaviour.nanoo and not behaviour.oflo
    except RuntimeError:  # The system is not configured yet.
        visible = _overflow_exposed
    if not visible:
        warnings.warn(message, IpuWarning, stacklevel=2)


def enclosing_accumulation() -> Accumulation | None:
    """Describe the pipeline or accumulation wrapper whose weight update is being traced, if there is one."""
    if not choice().is_sdk:
        found = _engine().accumulation.current()
        return Accumulation(found[0], found[1].name) if found else None
    from ipu_optim._compat import enclosing_graphs

    graphs = [graph for graph in enclosing_graphs() if graph.building_function]
    inside = any(op.type == "GradientAccumulationCount" for graph in graphs for op in graph.get_operations())
    return Accumulation(None, None) if inside else None


def report(condition: Any, message: str, value: Any) -> Any:
    """Return an op that tells the host `message` and `value` whenever `condition` holds."""
    import tensorflow as tf

    def tell() -> Any:
        if choice().is_sdk:
            told = api().internal_ops.print_tensor(value, name=message)
        else:
            told = _engine().host.warn(message, value)
        with tf.control_dependencies([told]):
            return tf.identity(True)

    return tf.cond(condition, tell, lambda: tf.constant(False))


def outlined(function: Callable[..., Any]) -> Callable[..., Any]:
    return api().outlined_function(function, unique_sharding=True)


def assume_equal_across_replicas(tensor: Any) -> Any:
    return api().cross_replica_ops.assume_equal_across_replicas(tensor)


def _engine() -> Any:
    return importlib.import_module("ipu_optim.cpu._engine")
