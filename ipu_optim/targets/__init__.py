"""Where ops will run. The few that must be built differently there come from one class each."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.backend import SDK, choice
from ipu_optim.targets.base import Accumulation, Target
from ipu_optim.targets.compiler import Compiler
from ipu_optim.targets.host import Host

__all__ = ["Accumulation", "Target", "current", "strategy_device"]


def current() -> Target:
    """Return the target of the ops that are being built. Ask once, at an entry point, and hand the answer down."""
    if not choice().is_sdk:
        from ipu_optim.targets.fallback import Fallback  # Beside an SDK, the fallback is never loaded.

        return Fallback()
    if _compat.compiling_with_xla() or "IPU" in _compat.current_device():
        return Compiler()
    with tf.init_scope():  # A tf.function does not pass the device that it is called on to its ops.
        return Compiler() if "IPU" in _compat.current_device() else Host()


def strategy_device(strategy: Any) -> str | None:
    """Return the IPU that holds the variables of one of Graphcore's strategies, and None for any other."""
    graphcores = choice().is_sdk and any(cls.__module__.startswith(SDK) for cls in type(strategy).__mro__)
    return strategy.extended.non_slot_devices(None) if graphcores else None
