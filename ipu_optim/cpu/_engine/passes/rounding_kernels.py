"""Rounding a float32 to a number that float16 holds, with no float16 op."""

from __future__ import annotations

import copy
import functools
import math
from typing import NamedTuple

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine.passes.library import Library
from ipu_optim.device.arithmetic import LARGEST, OVERFLOW

_SIGN, _EXPONENT = -(2**31), 0x7F800000
_DROPPED = 13
"""The bits of a float32's fraction that a float16 lacks."""
_LEAST_NORMAL = 2.0**-14
"""Below this, float16's step stays 2**-24."""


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
        within = tf.minimum(_up_or_down(size, _noise(x, *keys)), LARGEST) if self.stochastic else _nearest(size)
        beyond = tf.where(size < math.inf, self.overflow, tf.where(tf.math.is_nan(x), x, self.infinity))
        rounded = tf.where(size < OVERFLOW, within, beyond)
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


@functools.lru_cache(maxsize=None)
def as_op(kernel: Kernel) -> Library:
    """Return a function to be used as an op. A copy of it for each result would take far longer to prepare."""
    helper = function_of(kernel)
    function = copy.deepcopy(helper.functions[helper.main])
    function.signature.name += "_op"
    _compat.as_op(function)
    return Library({function.signature.name: function}, function.signature.name)


@functools.lru_cache(maxsize=None)
def in_few_ops() -> Library:
    """Return what `Kernel()` does, but for the sign of zero, in ops that are quick without XLA."""

    def rounded(x: tf.Tensor) -> list[tf.Tensor]:
        large = tf.minimum(_binade(x), 2.0**16) * (1.5 * 2**_DROPPED)  # float32's step there is float16's at x.
        raised = ((x + large) - large) * 2.0**112  # This overflows float32 where the rounded value does float16.
        # Snapshots keep TensorFlow from regrouping the factors, which would cancel, or underflow with a neighbour's.
        return [tf.raw_ops.Snapshot(input=tf.raw_ops.Snapshot(input=raised) * 2.0**-112)]

    return Library.traced(rounded, [tf.TensorSpec(None, tf.float32)], lasting=True)


def _binade(x: tf.Tensor) -> tf.Tensor:
    """Return the power of two that is 1024 of float16's steps at `x`."""
    return tf.maximum(tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(x, tf.int32), _EXPONENT), tf.float32), _LEAST_NORMAL)


def _nearest(size: tf.Tensor) -> tf.Tensor:
    step = _binade(size) * 2.0**-10
    return tf.round(size / step) * step


def _up_or_down(size: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
    """Add noise to the bits that are dropped. A subnormal is first moved to the normal range that has its step."""
    offset = tf.where(size < _LEAST_NORMAL, _LEAST_NORMAL, 0.0)
    kept = tf.bitwise.bitwise_and(tf.bitcast(size + offset, tf.int32) + noise, -(2**_DROPPED))
    return tf.bitcast(kept, tf.float32) - offset


def _noise(x: tf.Tensor, key: tf.Tensor, site: tf.Tensor) -> tf.Tensor:
    """Return random bits for each element, as a hash of its position. The order of ops cannot change them."""
    positions = tf.reshape(tf.range(tf.size(x)), tf.shape(x))
    return _high_bits(_scrambled(positions * 0x61C88647 + key * site), _DROPPED)


def _scrambled(value: tf.Tensor) -> tf.Tensor:
    """Mix an int32 into its high bits, with the shifts and factors of MurmurHash3's last step."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        value = tf.bitwise.bitwise_xor(value, _high_bits(value, 32 - shift)) * (factor - 2**32)
    return value


def _high_bits(value: tf.Tensor, count: int) -> tf.Tensor:
    return tf.bitwise.bitwise_and(tf.bitwise.right_shift(value, 32 - count), 2**count - 1)
