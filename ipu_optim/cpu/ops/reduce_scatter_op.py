"""Reducing over replicas, of which each keeps a part of the result."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf

from ipu_optim.cpu._engine import groups, program

_REDUCTIONS: dict[str, Callable[..., tf.Tensor]] = {
    "COLLECTIVE_OP_ADD": tf.reduce_sum,
    "COLLECTIVE_OP_MEAN": tf.reduce_mean,
    "COLLECTIVE_OP_MUL": tf.reduce_prod,
    "COLLECTIVE_OP_MIN": tf.reduce_min,
    "COLLECTIVE_OP_MAX": tf.reduce_max,
    "COLLECTIVE_OP_SQUARE_ADD": lambda rows, axis: tf.reduce_sum(tf.square(rows), axis),
    "COLLECTIVE_OP_LOCAL": lambda rows, axis: tf.gather(rows, groups.position(rows.shape[axis]), axis=axis),
}


def reduce_scatter(x: Any, replication_factor: int, op: str = "COLLECTIVE_OP_ADD", name: str | None = None) -> Any:
    """Return this replica's share of a reduced vector, padded with zeros. Several vectors give a list."""
    program.expect("reduce_scatter")
    if op not in _REDUCTIONS:
        raise ValueError(f"op is {op!r}: choose one of {', '.join(_REDUCTIONS)}.")

    def share(vector: Any) -> tf.Tensor:
        vector = tf.convert_to_tensor(vector)
        if vector.shape.rank != 1:
            raise ValueError(f"reduce_scatter takes vectors, not the shape {vector.shape}. Reshape it to [-1].")
        reduced = _REDUCTIONS[op](groups.gathered(vector, replication_factor), 0)
        padded = tf.pad(reduced, [[0, -vector.shape[0] % replication_factor]])
        return tf.gather(tf.reshape(padded, [replication_factor, -1]), groups.position(replication_factor))

    with tf.compat.v1.name_scope(name):
        shares = list(map(share, tf.nest.flatten(x)))
    return shares[0] if len(shares) == 1 else shares
