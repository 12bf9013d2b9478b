"""Histograms."""

from __future__ import annotations

from typing import Any

import tensorflow as tf


def histogram(inputs: Any, levels: Any, absolute_of_input: bool = False) -> tf.Tensor:
    """Count, in float32, the values below, between and above rising `levels`. One on a level counts above it."""
    values, levels = _vector("inputs", inputs), _vector("levels", levels)
    values = tf.abs(values) if absolute_of_input else values
    below = tf.math.count_nonzero(values < levels[:, None], 1, dtype=tf.int32)
    return tf.cast(tf.concat([below, [tf.size(values)]], 0) - tf.concat([[0], below], 0), tf.float32)


def histogram_update(hist: Any, inputs: Any, levels: Any, absolute_of_input: bool = False) -> tf.Tensor:
    """Return `hist` plus the histogram of `inputs`."""
    hist, counts = tf.convert_to_tensor(hist), histogram(inputs, levels, absolute_of_input)
    if hist.dtype != tf.float32 or not hist.shape.is_compatible_with(counts.shape):
        raise ValueError(f"hist is {hist.dtype.name} {hist.shape}: give float32, with one bin more than the levels.")
    return hist + counts


def histogram_normalize(hist: Any) -> tf.Tensor:
    return tf.divide(hist, tf.reduce_sum(hist, 0))


def fixed_width_bins(inputs: Any, n_bins: int) -> tf.Tensor:
    """Return `n_bins` evenly spaced levels, from the least of `inputs` to the greatest."""
    return tf.linspace(tf.reduce_min(inputs), tf.reduce_max(inputs), n_bins)


def _vector(key: str, x: Any) -> tf.Tensor:
    x = tf.convert_to_tensor(x)
    if x.dtype not in (tf.float16, tf.float32) or x.shape.rank != 1:
        raise ValueError(f"{key} is {x.dtype.name} {x.shape}: give a vector of float16 or float32.")
    return tf.cast(x, tf.float32)
