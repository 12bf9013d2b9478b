"""The arithmetic that schedules are written in, so that one formula serves the device and the host."""

from __future__ import annotations

import bisect
import math
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

Number = Any
"""A float32 tensor on the device; a float64, or an array of them, on the host."""


class Arithmetic(NamedTuple):
    number: Callable[[Any], Number]
    where: Callable[[Any, Number, Number], Number]
    minimum: Callable[[Number, Number], Number]
    maximum: Callable[[Number, Number], Number]
    power: Callable[[Number, Number], Number]
    floor: Callable[[Number], Number]
    absolute: Callable[[Number], Number]
    sin: Callable[[Number], Number]
    count_below: Callable[[Sequence[float], Number], Number]
    """How many of some ascending points are below a number."""
    item: Callable[[Sequence[float], Number], Number]
    """The item of a list at an index."""
    epsilon: float

    def periods(self, steps: Number, period: float) -> Number:
        """Count whole periods, exactly even where the division rounds or is done with a reciprocal."""
        count = self.floor(steps / period + self.absolute(steps / period) * (2 * self.epsilon))
        return self.where(count * period - steps > 0.5, count - 1, count)

    def held(self, step: Number, interval: int) -> Number:
        """Round a step down to a multiple of `interval`."""
        return step if interval == 1 else self.periods(step, interval) * interval

    def progress(self, steps: Number, length: Number) -> Number:
        """Return the share of `length` that has passed, which is exactly 1 from the end on."""
        return self.where(steps >= length, 1.0, steps / length)

    def half_cosine(self, progress: Number) -> Number:
        """Return `(1 + cos(pi * progress)) / 2`, in a form that keeps its precision near the end."""
        root = self.sin(math.pi / 2 * (1 - progress))
        return root * root


def _float32(value: Any) -> tf.Tensor:
    return tf.cast(value, tf.float32)


def _binary(function: Callable[..., tf.Tensor]) -> Callable[[Number, Number], Number]:
    return lambda x, y: function(_float32(x), _float32(y))


def _count_below(points: Sequence[float], x: Number) -> tf.Tensor:
    return tf.reduce_sum(_float32(tf.expand_dims(x, -1) > np.array(points, np.float32)), -1)


DEVICE = Arithmetic(
    _float32,
    lambda condition, x, y: tf.where(condition, _float32(x), _float32(y)),
    _binary(tf.minimum),
    _binary(tf.maximum),
    _binary(tf.pow),
    tf.floor,
    tf.abs,
    tf.sin,
    _count_below,
    lambda values, index: tf.gather(np.array(values, np.float32), tf.cast(index, tf.int32)),
    float(np.finfo(np.float32).eps),
)
HOST = Arithmetic(
    np.float64,
    np.where,
    np.minimum,
    np.maximum,
    np.power,
    np.floor,
    np.abs,
    np.sin,
    # For one step, turning a long list into an array would take far longer than looking it up.
    lambda points, x: np.searchsorted(points, x) if np.ndim(x) else bisect.bisect_left(points, x),
    lambda values, index: np.float64(np.take(values, np.int64(index)) if np.ndim(index) else values[int(index)]),
    float(np.finfo(np.float64).eps),
)
