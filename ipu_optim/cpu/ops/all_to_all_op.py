"""Exchanging values among consecutive groups of `replication_factor` replicas."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim.cpu._engine import groups, program


def all_gather(x: Any, replication_factor: int, name: str | None = None) -> Any:
    """Return each replica's `x` along a new first axis. Several tensors give a list. There is no gradient."""
    program.expect("all_gather")
    with tf.compat.v1.name_scope(name):
        gathered = [groups.gathered(each, replication_factor) for each in tf.nest.flatten(x)]
    return gathered[0] if len(gathered) == 1 else gathered


def all_to_all(
    x: Any, split_dimension: int, concat_dimension: int, replication_factor: int, name: str | None = None
) -> tf.Tensor:
    """Split `x` into one block for each replica, and join the blocks that this one receives."""
    program.expect("all_to_all")

    def exchanged(value: tf.Tensor, split: int, concat: int) -> tf.Tensor:
        blocks = groups.gathered(tf.stack(tf.split(value, replication_factor, split)), replication_factor)
        return tf.concat(tf.unstack(tf.gather(blocks, groups.position(replication_factor), axis=1)), concat)

    @tf.custom_gradient
    def exchange(value: tf.Tensor) -> Any:
        result = exchanged(value, split_dimension, concat_dimension)
        return result, lambda gradient: exchanged(gradient, concat_dimension, split_dimension)

    with tf.compat.v1.name_scope(name):
        return exchange(tf.convert_to_tensor(x))
