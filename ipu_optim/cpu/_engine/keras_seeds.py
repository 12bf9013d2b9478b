"""Gives each replica random numbers of its own in Keras 3's layers, as it has in those of Graphcore's Keras.

Keras 3 keeps a layer's seed in a variable, which is equal on all replicas.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

import tensorflow as tf

from ipu_optim._compat.intercepting import intercept
from ipu_optim.cpu._engine import markers, system

_MODULE = "keras.src.random.seed_generator"
_STRIDE = 1_000_003
"""Between two replicas' seeds, so that they do not meet the small ones that users give to neighbouring layers."""


def vary_by_replica(is_tracing: Callable[[], bool]) -> None:
    """From now on, add the replica's index to each seed that is drawn while `is_tracing()`."""
    if _MODULE in sys.modules:
        _intercept(sys.modules[_MODULE].SeedGenerator, is_tracing)


@functools.lru_cache(maxsize=None)
def _intercept(seed_generator: type, is_tracing: Callable[[], bool]) -> None:
    def next_seed(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        seed = proceed(*args, **kwargs)
        if not is_tracing() or system.state.identical_replicas:
            return seed
        return seed + tf.cast(markers.replica_index() * [_STRIDE, 0], seed.dtype)

    intercept(seed_generator, "next", next_seed, replaces=True)  # So the trainer's own seeds come first.
