"""The device's own kernels, which take and return float16 but are one op, so their result is rounded once."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim.cpu._engine import markers


def wide(x: Any) -> tf.Tensor:
    """Return an operand as the kernel computes with it."""
    x = tf.convert_to_tensor(x)
    return markers.lone_cast(x, tf.float32) if x.dtype == tf.float16 else x


def result(x: tf.Tensor, dtype: tf.DType, name: str | None = None) -> tf.Tensor:
    return tf.identity(markers.lone_cast(x, dtype), name)
