"""Matrix products in parts, and sums of segments."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

_DIMENSIONS = ("a_columns", "a_rows_b_columns", "b_rows")


def serialized_matmul(
    a: tf.Tensor,
    b: tf.Tensor,
    serialization_factor: int,
    serialization_dimension: str,
    transpose_a: bool = False,
    transpose_b: bool = False,
    name: str | None = None,
) -> tf.Tensor:
    """Multiply `[..., m, k]` by `[..., k, n]` in parts.

    `a_columns` splits m, `a_rows_b_columns` splits k, and `b_rows` splits n. Only a split of k changes the result,
    since each part is rounded before it is added.
    """
    a, b, factor = tf.convert_to_tensor(a), tf.convert_to_tensor(b), int(serialization_factor)
    if serialization_dimension not in _DIMENSIONS:
        raise ValueError(
            f"serialization_dimension is {serialization_dimension!r}: choose one of {', '.join(_DIMENSIONS)}."
        )
    if min(a.shape.rank, b.shape.rank) < 2:
        raise ValueError(f"a and b have the shapes {a.shape} and {b.shape}: give each at least two axes.")
    (m, k_of_a), (k_of_b, n) = (-1, -2) if transpose_a else (-2, -1), (-1, -2) if transpose_b else (-2, -1)
    size = (a.shape[m], a.shape[k_of_a], b.shape[n])[_DIMENSIONS.index(serialization_dimension)]
    if factor < 1 or (size or 0) % factor:
        raise ValueError(f"serialization_factor is {factor}: give a divisor of {size}, the size of that dimension.")
    product = functools.partial(tf.matmul, transpose_a=transpose_a, transpose_b=transpose_b)
    with tf.name_scope(name or "serialized_matmul"):
        if serialization_dimension != "a_rows_b_columns":
            return product(a, b)
        return functools.reduce(tf.add, map(product, tf.split(a, factor, k_of_a), tf.split(b, factor, k_of_b)))


def segment_sum(data: Any, segment_ids: Any, num_segments: int, name: str | None = None) -> tf.Tensor:
    """`tf.math.segment_sum` with a result of static shape. The ids must be sorted."""
    if num_segments < 1:
        raise ValueError(f"num_segments is {num_segments}: give at least 1.")
    data, ids = tf.convert_to_tensor(data), tf.convert_to_tensor(segment_ids, tf.int32)
    if not data.shape.is_fully_defined() or not data.shape.rank or ids.shape.as_list() != [data.shape[0]]:
        raise ValueError(f"data is {data.shape} and segment_ids {ids.shape}: give static shapes, and an id per row.")
    return tf.math.unsorted_segment_sum(data, ids, int(num_segments), name)
