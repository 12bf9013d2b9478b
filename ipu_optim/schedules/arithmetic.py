"""The arithmetic that schedules are written in, so that one formula serves the device and the host."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import numpy as np
import tensorflow as tf

Number = Any
"""A float32 tensor on the device; a float64 array or float on the host."""


class Arithmetic(NamedTuple):
    number: Callable[[Any], Number]
    where: Callable[[Any, Number, Number], Number]
    minimum: Callable[[Number, Number], Number]
    maximum: Callable[[Number, Number], Number]
    power: Callable[[Number, Number], Number]
    floor: Callable[[Number], Number]
    cos: Callable[[Number], Number]
    epsilon: float

    def periods(self, steps: Number, period: float) -> Number:
        """Count whole periods. The nudge is for compilers that divide by multiplying with a reciprocal."""
        return self.floor(steps / period * (1 + 2 * self.epsilon))

    def progress(self, steps: Number, length: Number) -> Number:
        """Return the share of `length` that has passed, held to 0..1, and exactly 1 from the end on."""
        return self.where(steps >= length, 1.0, self.maximum(steps / length, 0.0))


def _float32(value: Any) -> tf.Tensor:
    return tf.cast(value, tf.float32)


def _binary(function: Callable[..., tf.Tensor]) -> Callable[[Number, Number], Number]:
    return lambda x, y: function(_float32(x), _float32(y))


DEVICE = Arithmetic(
    _float32,
    lambda condition, x, y: tf.where(condition, _float32(x), _float32(y)),
    _binary(tf.minimum),
    _binary(tf.maximum),
    _binary(tf.pow),
    tf.floor,
    tf.cos,
    float(np.finfo(np.float32).eps),
)
HOST = Arithmetic(
    np.float64, np.where, np.minimum, np.maximum, np.power, np.floor, np.cos, float(np.finfo(np.float64).eps)
)
