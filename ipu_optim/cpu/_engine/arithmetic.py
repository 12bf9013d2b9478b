"""Whose arithmetic a program gets, a CPU's or an IPU's, and the keys from which its random numbers come."""

from __future__ import annotations

import os
from typing import Any, ContextManager, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim.cpu._engine import notes, system
from ipu_optim.errors import ConfigError, suggest

VARIABLE = "IPU_OPTIM_ARITHMETIC"
NOT_FOR_THE_SDK = (
    "The choice of arithmetic is for the CPU fallback, and Graphcore's SDK is in use: an IPU has its own, and the IPU "
    "Model overflows to infinity. Set IPU_OPTIM_BACKEND=cpu to use the fallback."
)
_NAMES = ("cpu", "ipu")


def is_chosen() -> bool:
    return bool(os.environ.get(VARIABLE, "").strip())


def is_the_ipus() -> bool:
    name = os.environ.get(VARIABLE, "").strip().lower() or "ipu"
    if name not in _NAMES:
        problem = f"choose one of {', '.join(_NAMES)}.{suggest(name, _NAMES)}"
        raise ConfigError(f"{VARIABLE} is {name!r}: {problem}", key=VARIABLE, value=name, problem=problem)
    return name == "ipu"


def place(name: str) -> ContextManager[None]:
    """Say which part of a pipeline the ops inside belong to, for traps and counts to name."""
    return notes.scope(notes.PLACE, name)


def keys(ordinal: int, replicas: int, *, between_processes: bool = False, seeds: Sequence[int] = ()) -> tf.Tensor:
    """Return new keys with each run: the one that all replicas share, and then each one's own.

    Until `reset_ipu_seed` is called they follow `seeds`, or are random if there are none. Processes cannot see each
    other's seeds, so those of a program that spans several share a fixed sequence.
    """
    agreed, unless_reset = np.random.default_rng(0), np.random.default_rng(seeds or None)

    def draw() -> Any:
        shared, *own = system.state.generators.get(ordinal, unless_reset).integers(2**31, size=replicas + 1)
        own = own[:1] * replicas if system.state.identical_replicas else own
        return np.array([agreed.integers(2**31) if between_processes else shared, *own], np.int32)

    return tf.numpy_function(draw, [], tf.int32)
