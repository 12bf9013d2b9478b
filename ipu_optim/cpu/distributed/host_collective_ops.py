"""Collectives among the hosts' instances. The fallback is the only one."""

from __future__ import annotations

from typing import Any

import tensorflow as tf


def allgather(value: Any, tensor_name: str | None = None) -> tf.Tensor:
    """Return each instance's value along a new first axis."""
    return tf.expand_dims(value, 0)


def allreduce(value: Any, reduce_op: tf.distribute.ReduceOp, tensor_name: str | None = None) -> tf.Tensor:
    if not isinstance(reduce_op, tf.distribute.ReduceOp):
        raise TypeError(f"reduce_op is {reduce_op!r}: give tf.distribute.ReduceOp.SUM or MEAN.")
    return tf.convert_to_tensor(value)


def broadcast(value: Any, root_rank: int = 0, tensor_name: str | None = None) -> tf.Tensor:
    if root_rank != 0:
        raise ValueError(f"root_rank is {root_rank}, but the CPU fallback has one instance. Give 0.")
    return tf.convert_to_tensor(value)
