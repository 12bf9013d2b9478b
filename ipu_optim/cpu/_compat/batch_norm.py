"""Batch normalization with float16 weights, as Graphcore's TensorFlow and Keras have it. Stock ones need float32."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import tensorflow as tf
import wrapt
from tensorflow.python.ops import gen_nn_ops, nn_impl
from tensorflow.python.util import dispatch

_stock = gen_nn_ops.fused_batch_norm_v3
_KERAS_2_MODULES = [
    f"{root}.layers.normalization.batch_normalization" for root in ("keras", "keras.src", "tf_keras.src")
]


@functools.lru_cache(maxsize=None)
def accept_float16_weights() -> None:
    gen_nn_ops.fused_batch_norm_v3 = _fused_batch_norm
    _CastingTheScale().register(nn_impl.batch_normalization)
    for name in _KERAS_2_MODULES:
        wrapt.register_post_import_hook(_keep_float16_weights, name)


class _CastingTheScale(dispatch.OpDispatcher):
    """TensorFlow asks this after a call of `batch_normalization` has failed."""

    def handle(self, args: Any, kwargs: Any) -> Any:
        given = inspect.signature(nn_impl.batch_normalization).bind(*args, **kwargs).arguments
        dtype, scale_dtype = (getattr(given[name], "dtype", None) for name in ("x", "scale"))
        if dtype is None or scale_dtype is None or dtype == scale_dtype:
            return self.NOT_SUPPORTED
        return nn_impl.batch_normalization(**{**given, "scale": tf.cast(given["scale"], dtype)})


def _keep_float16_weights(module: Any) -> None:
    """Keras 2 gives a layer whose policy is `float16` float32 weights. Keras 3 has no such rule."""
    if hasattr(module, "BatchNormalizationBase"):
        stock = module.BatchNormalizationBase._param_dtype.fget
        module.BatchNormalizationBase._param_dtype = property(
            lambda layer: tf.float16 if layer.dtype == "float16" else stock(layer)
        )


@functools.wraps(_stock)
def _fused_batch_norm(x: Any, scale: Any, offset: Any, mean: Any, variance: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(scale, "dtype", None) != tf.float16:
        return _stock(x, scale, offset, mean, variance, *args, **kwargs)
    result = _stock(x, *(tf.cast(each, tf.float32) for each in (scale, offset, mean, variance)), *args, **kwargs)
    return result._replace(
        batch_mean=tf.cast(result.batch_mean, tf.float16), batch_variance=tf.cast(result.batch_variance, tf.float16)
    )
