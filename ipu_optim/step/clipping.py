"""Measuring gradients, and clipping them. The arithmetic is float32."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.spec.options import Options


def norm(*tensors: tf.Tensor, branch: bool = False) -> tf.Tensor:
    """Return the norm of all elements together, even where their squares leave float32's range.

    A first pass tells whether they do, and a second then measures in another unit. With `branch`, the second
    runs only if it is needed, which pays on a CPU for many tensors.
    """
    rough = _norm_in_unit(tensors, None)
    if all(tensor.dtype == tf.float16 for tensor in tensors):  # float32 holds all of their squares.
        return rough
    unit = tf.where(rough < 2.0**-40, 2.0**80, tf.where(rough > 2.0**60, 2.0**-80, 1.0))
    if len(tensors) == 1 or not branch:
        return _norm_in_unit(tensors, unit)
    return _compat.cond_as_one_op(tf.equal(unit, 1.0), lambda: rough, lambda: _norm_in_unit(tensors, unit))


def _norm_in_unit(tensors: Sequence[tf.Tensor], unit: tf.Tensor | None) -> tf.Tensor:
    halves = []
    for tensor in tensors:
        with _compat.colocated(tensor):
            if tensor.dtype == tf.float16:
                # A compiler would share a plain cast with the update, and keep that copy until all norms are known.
                tensor = tf.cast(tf.abs(tensor), tf.float32)
            halves.append(tf.nn.l2_loss(tensor if unit is None else tensor * unit))
    root = tf.sqrt(2 * tf.add_n(halves))
    return root if unit is None else root / unit


def count_above(tensors: Sequence[tf.Tensor], edge: Any) -> tf.Tensor:
    """Return how many of all elements have a magnitude above `edge`."""
    counts = []
    for tensor in tensors:
        with _compat.colocated(tensor):
            limit = tf.cast(tf.minimum(edge, float(tensor.dtype.max) * (1 - 2**-10)), tensor.dtype)
            counts.append(tf.reduce_sum(tf.cast(tf.abs(tensor) > limit, tf.float32)))
    return tf.add_n(counts)


def shrinkage(size: tf.Tensor, limit: float | tf.Tensor) -> tf.Tensor:
    """Return the factor that brings a norm within `limit`."""
    return limit / tf.maximum(size, limit)


def scale_and_clip(gradient: tf.Tensor, factor: tf.Tensor | None, options: Options) -> tf.Tensor:
    """Multiply by `factor`, if there is one. Then apply the limits that concern one tensor."""
    with _compat.colocated(gradient):
        gradient = tf.cast(gradient, tf.float32)
        if factor is not None:
            gradient = gradient * factor
        if options.clip_value and options.clip_value_first:
            gradient = tf.clip_by_value(gradient, -options.clip_value, options.clip_value)
        if options.clip_tensor_norm:
            gradient = gradient * shrinkage(norm(gradient), options.clip_tensor_norm)
        if options.clip_value and not options.clip_value_first:
            gradient = tf.clip_by_value(gradient, -options.clip_value, options.clip_value)
    return gradient
