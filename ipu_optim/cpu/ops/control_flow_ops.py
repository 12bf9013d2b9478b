"""Ordering ops."""

from __future__ import annotations

from typing import Any

import tensorflow as tf


def barrier(tensors: Any, insert_barrier_for_gradients: bool = False, name: str | None = None) -> Any:
    """Return the tensors once all are computed. That steers an IPU's scheduler, and changes no value."""
    flat = [tf.convert_to_tensor(x) for x in tf.nest.flatten(tensors)]
    with tf.control_dependencies(flat):
        return tf.nest.pack_sequence_as(tensors, [tf.identity(x, name) for x in flat])
