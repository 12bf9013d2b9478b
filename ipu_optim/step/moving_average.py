"""Averages of the weights: an exponential moving one, or one that the algorithm keeps itself."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from ipu_optim.spec.algorithm import Builder
from ipu_optim.spec.specification import Spec
from ipu_optim.state.names import AVERAGE, AVERAGE_OFFSET

UNSET = 2.0**127
"""What the slot holds until its weight's first update. Only then is it known what was loaded into the weight."""

_averaging: list[Builder] = []


def averaging(builder: Builder) -> Builder:
    """Mark the builder of an algorithm that has the `AVERAGE_OFFSET` slot."""
    _averaging.append(builder)
    return builder


def slot_for(spec: Spec) -> str | None:
    """Name the slot that gives the weights to evaluate, if there is one. The `moving_average` option wins."""
    if spec.options.moving_average:
        return AVERAGE
    return AVERAGE_OFFSET if any(algorithm.builder in _averaging for algorithm in spec.algorithms) else None


def current(average: tf.Variable, weight: tf.Variable) -> tf.Tensor:
    value = average.read_value()
    return tf.where(tf.equal(value, UNSET), tf.cast(weight, tf.float32), value)


def as_weight(average: np.ndarray, weight: np.ndarray, slot: str = AVERAGE) -> np.ndarray:
    """Return the average that this value of the slot stands for, on the host and in the weight's dtype."""
    if slot == AVERAGE_OFFSET:
        return np.asarray(weight.astype(np.float32) + average.astype(np.float32)).astype(weight.dtype)
    return np.where(average == UNSET, weight, average).astype(weight.dtype)
