"""Averages of the weights: an exponential moving one, or one that the algorithm keeps itself."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.spec.algorithm import Builder
from ipu_optim.spec.specification import Spec

SLOT = "average"
UNSET = 2.0**127
"""What the slot holds until its weight's first update. Only then is it known what was loaded into the weight."""
OFFSET = "average_offset"
"""The slot of an algorithm that keeps an average itself: how far that is from the weight."""

_averaging: list[Builder] = []


def averaging(builder: Builder) -> Builder:
    """Mark the builder of an algorithm that has the `OFFSET` slot."""
    _averaging.append(builder)
    return builder


def slot_for(spec: Spec) -> str | None:
    """Name the slot that gives the weights to evaluate, if there is one. The `moving_average` option wins."""
    if spec.options.moving_average:
        return SLOT
    return OFFSET if any(algorithm.builder in _averaging for algorithm in spec.algorithms) else None


def current(average: tf.Variable, weight: tf.Variable) -> tf.Tensor:
    value = average.read_value()
    return tf.where(tf.equal(value, UNSET), tf.cast(weight, tf.float32), value)


def as_weight(average: np.ndarray, weight: np.ndarray, slot: str = SLOT) -> np.ndarray:
    """Return the average that this value of the slot stands for, on the host and in the weight's dtype."""
    if slot == OFFSET:
        return np.asarray(weight.astype(np.float32) + average.astype(np.float32)).astype(weight.dtype)
    return np.where(average == UNSET, weight, average).astype(weight.dtype)


@contextlib.contextmanager
def swapped_in(pairs: Sequence[tuple[tf.Variable, tf.Variable]], session: Any, slot: str = SLOT) -> Iterator[None]:
    """Give each weight its average's value, and its own back afterwards. The copies wait on the host."""
    weights = [_compat.all_copies(weight) for weight, _ in pairs]
    originals = _compat.read_values(weights, session)
    averages = _compat.read_values([average for _, average in pairs], session)
    values = [as_weight(average, original, slot) for average, original in zip(averages, originals)]
    _compat.load_values(weights, values, session)
    try:
        yield
    finally:
        _compat.load_values(weights, originals, session)
