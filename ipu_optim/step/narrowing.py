"""Storing an optimizer's state in 16 bits.

Rounding to nearest loses any change of less than half a step between neighbouring numbers. A mean that decays slowly
then never moves, and one that should vanish sticks just above zero. So small changes are dithered: rounded up in a
share of the updates that equals their share of a step. That needs no random numbers, so all replicas and a resumed run
round alike.
"""

from __future__ import annotations

import tensorflow as tf

_EXPONENT = 0x7F80_0000
_STEPS = {tf.float16: (2.0**-10, 2.0**-24), tf.bfloat16: (2.0**-7, 2.0**-126)}
"""The distance between neighbouring values: as a share of the power of two below them, and at its least."""
_FIBONACCI = 28657, 46368
"""Multiples of their ratio fill the interval from 0 to 1 evenly, however few are taken. Their product fits int32."""
_SMALL_CHANGE = 4
"""In steps. Rounding to nearest is off by at most an eighth of a larger change."""


def spacing(value: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Return the distance between the two numbers of a 16-bit `dtype` that lie around a float32 value."""
    power_below = tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(value, tf.int32), _EXPONENT), tf.float32)
    share, least = _STEPS[dtype.base_dtype]
    return tf.maximum(power_below * share, least)


def dither_at(update: tf.Tensor) -> tf.Tensor:
    """Return the number between 0 and 1 that decides how the update of this number rounds."""
    stride, period = _FIBONACCI
    return (tf.cast(update % period * stride % period, tf.float32) + 0.5) / period


def narrowed(new: tf.Tensor, old: tf.Tensor, dither: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Round a slot's `new` value. `old` is its last one, also in float32."""
    step = spacing(new, dtype)
    is_small = tf.abs(new - old) < _SMALL_CHANGE * step
    steps = new / step
    below = tf.floor(steps)
    rounded = tf.where(is_small, (below + tf.cast(steps - below > dither, tf.float32)) * step, new)
    # One large gradient must not leave a float16 slot infinite for good.
    return tf.cast(tf.clip_by_value(rounded, dtype.min, dtype.max) if dtype == tf.float16 else rounded, dtype)
