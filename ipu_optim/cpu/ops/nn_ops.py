"""Activation functions."""

from __future__ import annotations

import tensorflow as tf


def gelu(x: tf.Tensor, approximate: bool = True, name: str | None = None) -> tf.Tensor:
    """GELU. Unlike `tf.nn.gelu`, the default is the tanh approximation."""
    return tf.nn.gelu(x, approximate, name)
