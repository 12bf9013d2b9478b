"""Rounding a float32 to a number that float16 holds, with no float16 op."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import tensorflow as tf

from ipu_optim.cpu._engine.passes.library import Library
from ipu_optim.device.arithmetic import LARGEST, OVERFLOW

_EXPONENT, _SIGN = 0x7F800000, -(2**31)
_LEAST_NORMAL = 0x38800000
"""The bits of 2**-14. Below it, float16's step stays 2**-24."""


class Kernel(NamedTuple):
    overflow: float = math.inf
    """The magnitude that an overflow gives."""
    infinity: float = math.inf
    """The magnitude that an infinite float32 result gives."""
    stochastic: bool = False
    """Whether it also takes the run's key, and a number of the op's own."""
    counts: bool = False
    """Whether it also returns how many values overflowed, how many became zero, and how many there were."""

    @property
    def inputs(self) -> list[tf.DType]:
        return [tf.float32, *[tf.int32, tf.int32] * self.stochastic]

    @property
    def outputs(self) -> list[tf.DType]:
        return [tf.float32, *[tf.int64] * self.counts]

    def __call__(self, x: tf.Tensor, *keys: tf.Tensor) -> list[tf.Tensor]:
        bits, size = tf.bitcast(x, tf.int32), tf.abs(x)
        step = tf.bitcast(tf.maximum(tf.bitwise.bitwise_and(bits, _EXPONENT), _LEAST_NORMAL), tf.float32) * 2.0**-10
        steps = size / step
        if self.stochastic:
            below = tf.floor(steps)
            whole = below + tf.cast(steps - below > _uniform(x, *keys), tf.float32)
        else:
            whole = tf.round(steps)
        beyond = tf.where(size < math.inf, self.overflow, tf.where(tf.math.is_nan(x), x, self.infinity))
        rounded = tf.where(size < OVERFLOW, tf.minimum(whole * step, LARGEST), beyond)
        signed = tf.bitwise.bitwise_or(tf.bitcast(rounded, tf.int32), tf.bitwise.bitwise_and(bits, _SIGN))
        result = tf.bitcast(signed, tf.float32)
        return [result, self._counts(size, rounded)] if self.counts else [result]

    def _counts(self, size: tf.Tensor, rounded: tf.Tensor) -> tf.Tensor:
        overflowed = (size >= OVERFLOW) & (size < math.inf) if math.isinf(self.infinity) else size >= OVERFLOW
        flags = [overflowed, (size > 0) & tf.equal(rounded, 0)]
        return tf.cast([[*(tf.reduce_sum(tf.cast(flag, tf.int32)) for flag in flags), tf.size(size)]], tf.int64)


@functools.lru_cache(maxsize=None)
def function_of(kernel: Kernel) -> Library:
    """Return the same function each time, so that XLA compiles it once per shape."""
    specs = [tf.TensorSpec(None if dtype == tf.float32 else [], dtype) for dtype in kernel.inputs]
    return Library.traced(lambda *inputs: kernel(*inputs), specs, lasting=True)


def _uniform(x: tf.Tensor, key: tf.Tensor, site: tf.Tensor) -> tf.Tensor:
    """Return noise in [0, 1), as a hash of each element's position. The order of ops cannot change it."""
    positions = tf.reshape(tf.range(tf.size(x)), tf.shape(x))
    noise = _scrambled(positions * 0x61C88647 + _scrambled(_scrambled(key) + site))
    return tf.cast(_high_bits(noise, 24), tf.float32) * 2.0**-24


def _scrambled(value: tf.Tensor) -> tf.Tensor:
    """Mix the bits of an int32, with the shifts and factors of MurmurHash3's last step."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        value = tf.bitwise.bitwise_xor(value, _high_bits(value, 32 - shift)) * (factor - 2**32)
    return tf.bitwise.bitwise_xor(value, _high_bits(value, 16))


def _high_bits(value: tf.Tensor, count: int) -> tf.Tensor:
    return tf.bitwise.bitwise_and(tf.bitwise.right_shift(value, 32 - count), 2**count - 1)
