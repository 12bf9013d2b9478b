"""Graphcore's TensorFlow has a float16 `qr`, which an orthogonal initializer needs. Stock TensorFlow 2.6 has none."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf
from tensorflow.python.framework import kernels
from tensorflow.python.ops import gen_linalg_ops

from ipu_optim._compat.intercepting import intercept


def accept_float16() -> None:
    """This changes only calls that would have found no kernel."""
    on_cpu = [kernel for kernel in kernels.get_registered_kernels_for_op("Qr").kernel if kernel.device_type == "CPU"]
    if not any(tf.float16.as_datatype_enum in kernel.constraint[0].allowed_values.list.type for kernel in on_cpu):
        for module in {gen_linalg_ops, tf.linalg, tf.compat.v1.linalg, tf.compat.v2.linalg}:
            intercept(module, "qr", _qr)


def _qr(stock: Callable[..., Any], input: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(input, "dtype", None) != tf.float16:
        return stock(input, *args, **kwargs)
    factors = stock(tf.cast(input, tf.float32), *args, **kwargs)
    return tf.nest.map_structure(lambda factor: tf.cast(factor, tf.float16), factors)
