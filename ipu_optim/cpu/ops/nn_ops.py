"""Activation functions."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim.cpu._engine import fused


def gelu(x: tf.Tensor, approximate: bool = True, name: str | None = None) -> tf.Tensor:
    """GELU. Unlike `tf.nn.gelu`, the default is the tanh approximation."""
    return tf.nn.gelu(x, approximate, name)


def swish(x: Any, name: str | None = None) -> tf.Tensor:
    """`x * sigmoid(x)`."""
    x = tf.convert_to_tensor(x)
    wide = fused.wide(x)
    return fused.result(wide * tf.sigmoid(wide), x.dtype, name)


def hard_sigmoid(x: Any, name: str | None = None) -> tf.Tensor:
    """`0.2 * x + 0.5`, clipped to between 0 and 1, as in Keras 2. That of Keras 3 has another slope."""
    x = tf.convert_to_tensor(x)
    return fused.result(tf.clip_by_value(0.2 * fused.wide(x) + 0.5, 0.0, 1.0), x.dtype, name)


def softmax(x: Any, stable: bool = False, name: str | None = None) -> tf.Tensor:
    """Softmax over the last axis. Unless it is `stable` the maximum is not subtracted, so `exp` can overflow."""
    if stable:
        return tf.nn.softmax(x, name=name)
    powers = tf.exp(x)
    wide = fused.wide(powers)
    return fused.result(wide / tf.reduce_sum(wide, -1, keepdims=True), powers.dtype, name)
