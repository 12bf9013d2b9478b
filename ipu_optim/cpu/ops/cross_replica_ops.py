"""Reductions over replicas, or over consecutive groups of `replica_group_size` of them."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim.cpu._engine import accumulation, markers, notes, program, sparse


def cross_replica_sum(x: Any, replica_group_size: int | None = None, name: str | None = None) -> tf.Tensor:
    program.expect("cross_replica_sum")
    return _sum(_dense(x), replica_group_size, name)


def cross_replica_mean(x: Any, replica_group_size: int | None = None, name: str | None = None) -> tf.Tensor:
    program.expect("cross_replica_mean")
    x = _dense(x)
    if not tf.inside_function():
        return x
    wide = markers.lone_cast(x, tf.float32) if x.dtype in sparse.SIXTEEN_BITS else x  # The sum may not fit 16 bits.
    if wide.dtype == tf.float32:
        with tf.compat.v1.name_scope(name):
            mean = markers.replica_sum(wide, replica_group_size, mean=True)
    else:
        mean = _sum(wide, replica_group_size, name) / tf.cast(replica_group_size or markers.replica_count(), wide.dtype)
    with notes.scope(notes.ALL_REDUCE, True):
        mean = markers.lone_cast(mean, x.dtype)
    if accumulation.current():
        return mean
    return tf.raw_ops.PreventGradient(input=mean, message="cross_replica_mean has none. Divide a cross_replica_sum.")


def assume_equal_across_replicas(tensors: Any, inplace: bool = False) -> Any:
    """Promise that all replicas hold the same values, so that control flow on them may contain reductions."""
    return tf.nest.map_structure(markers.assumed_equal, tensors)


def _dense(x: Any) -> tf.Tensor:
    return markers.lone_cast(sparse.dense(x), x.dtype) if isinstance(x, tf.IndexedSlices) else tf.convert_to_tensor(x)


def _sum(x: tf.Tensor, group_size: int | None, name: str | None) -> tf.Tensor:
    def total(value: tf.Tensor) -> tf.Tensor:
        return markers.replica_sum(tf.convert_to_tensor(value), group_size)

    with tf.compat.v1.name_scope(name):
        if accumulation.current() or not tf.inside_function():  # No gradient, or no replicas.
            return total(x)
        return tf.custom_gradient(lambda value: (total(value), total))(x)
