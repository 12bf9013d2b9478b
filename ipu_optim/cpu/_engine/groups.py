"""Collectives within consecutive groups of replicas, built on the one that the passes know: the sum."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim.cpu._engine import markers


def position(size: int) -> tf.Tensor:
    """Return this replica's place in its group."""
    return markers.replica_index() % size


def gathered(x: Any, size: int) -> tf.Tensor:
    """Return the group's values along a new first axis. Each replica adds zeros to the others' rows, which is exact."""
    if size < 1:
        raise ValueError(f"replication_factor is {size}: give at least 1.")
    if size > 1 and tf.executing_eagerly():
        raise ValueError(f"replication_factor is {size}, but eager code has one replica. Call it in IPUStrategy.run.")
    x = tf.convert_to_tensor(x)
    is_mine = tf.reshape(tf.equal(tf.range(size), position(size)), [size] + [1] * x.shape.rank)
    rows = markers.replica_sum(tf.where(is_mine, x, tf.zeros([], x.dtype)), size)
    return tf.raw_ops.PreventGradient(input=rows, message="On an IPU, a gather or scatter over replicas has none.")
