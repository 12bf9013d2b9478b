"""Norms and clipping, on float32 gradients."""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from ipu_optim.step.options import Options


def norm(*tensors: tf.Tensor) -> tf.Tensor:
    """Return the norm of all elements together. Each tensor is reduced where it lies, in one pass."""
    halves = []
    for tensor in tensors:
        with tf.compat.v1.colocate_with(tensor):
            halves.append(tf.nn.l2_loss(tensor))
    return tf.sqrt(2 * tf.add_n(halves))


def shrinkage(size: tf.Tensor, limit: float) -> tf.Tensor:
    """Return the factor that brings a norm within `limit`."""
    return limit / tf.maximum(size, limit)


def scale_and_clip(gradients: Sequence[tf.Tensor], factor: float | tf.Tensor, options: Options) -> list[tf.Tensor]:
    """Multiply by `factor`, then apply the limits that concern one tensor at a time."""
    result = []
    for gradient in gradients:
        with tf.compat.v1.colocate_with(gradient):
            if tf.is_tensor(factor) or factor != 1:
                gradient = gradient * factor
            if options.clip_tensor_norm:
                gradient = gradient * shrinkage(norm(gradient), options.clip_tensor_norm)
            if options.clip_value:
                gradient = tf.clip_by_value(gradient, -options.clip_value, options.clip_value)
        result.append(gradient)
    return result
