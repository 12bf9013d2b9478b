"""Graphcore's TensorFlow takes float16 weights in `fused_batch_norm`, where the stock op needs float32."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import gen_nn_ops

_stock = gen_nn_ops.fused_batch_norm_v3


def accept_float16_weights() -> None:
    """This changes only calls that would have been a `TypeError`."""
    gen_nn_ops.fused_batch_norm_v3 = _fused_batch_norm


@functools.wraps(_stock)
def _fused_batch_norm(x: Any, scale: Any, offset: Any, mean: Any, variance: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(scale, "dtype", None) != tf.float16:
        return _stock(x, scale, offset, mean, variance, *args, **kwargs)
    result = _stock(x, *(tf.cast(each, tf.float32) for each in (scale, offset, mean, variance)), *args, **kwargs)
    return result._replace(
        batch_mean=tf.cast(result.batch_mean, tf.float16), batch_variance=tf.cast(result.batch_variance, tf.float16)
    )
