"""The gradient of a dense layer, as one product per window.

Each micro-batch gives `x.T @ dy`. With the few rows of an IPU's micro-batch, writing that matrix and adding it to
the total costs more than its arithmetic. The stacked `x` times the stacked `dy` is the same sum.

That holds only in float32. In float16, each micro-batch's product may underflow or overflow, and that must show.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

_MOST_MEMORY = 4
"""The factors of a window may take this many times the gradient's size."""


def factors(gradient: tf.Tensor, count: Any) -> list[tf.Tensor]:
    """Return `x` and `dy` if the gradient is such a product and keeping them pays, and otherwise nothing."""
    op = gradient.op
    if op.type != "MatMul" or op.control_inputs or gradient.dtype != tf.float32 or tf.is_tensor(count):
        return []
    sizes = [factor.shape.num_elements() for factor in op.inputs]
    if not all(sizes) or not op.get_attr("transpose_a") or op.get_attr("transpose_b"):
        return []
    kept, size = sum(sizes), gradient.shape.num_elements()
    pays = count > 1 and kept <= size
    fits = kept * count <= _MOST_MEMORY * size
    return list(op.inputs) if pays and fits else []


def total(xs: tf.Tensor, dys: tf.Tensor) -> tf.Tensor:
    """Return the sum of the products, from the rows of all micro-batches."""
    return tf.matmul(xs, dys, transpose_a=True)
