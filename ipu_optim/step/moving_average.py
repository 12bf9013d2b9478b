"""An exponential moving average of the weights."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim import _compat

SLOT = "average"
UNSET = 2.0**127
"""What the slot holds until its weight's first update. Only then is it known what was loaded into the weight."""


def current(average: tf.Variable, weight: tf.Variable) -> tf.Tensor:
    value = average.read_value()
    return tf.where(tf.equal(value, UNSET), tf.cast(weight, tf.float32), value)


def as_weight(average: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return what `current` would, on the host and in the weight's dtype."""
    return np.where(average == UNSET, weight, average).astype(weight.dtype)


@contextlib.contextmanager
def swapped_in(pairs: Sequence[tuple[tf.Variable, tf.Variable]], session: Any) -> Iterator[None]:
    """Give each weight its average's value, and its own back afterwards. The copies wait on the host."""
    weights = [_compat.all_copies(weight) for weight, _ in pairs]
    originals = _compat.read_values(weights, session)
    averages = _compat.read_values([average for _, average in pairs], session)
    values = list(map(as_weight, averages, originals))
    _compat.load_values(weights, values, session)
    try:
        yield
    finally:
        _compat.load_values(weights, originals, session)
