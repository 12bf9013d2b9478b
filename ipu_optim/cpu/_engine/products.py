"""The gradient of a dense layer, as one product per window.

Each micro-batch gives `x.T @ dy`. With the few rows of an IPU's micro-batch, writing that matrix and adding it to
the total costs more than its arithmetic. The stacked `x` times the stacked `dy` is the same sum.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.device.arithmetic import LARGEST

_MOST_MEMORY = 4
"""The factors of a window may take this many times the gradient's size."""


def factors(gradient: tf.Tensor, count: Any, *, float16: bool = False) -> list[tf.Tensor]:
    """Return `x` and `dy` in float32 if the gradient is such a product and keeping them pays, and otherwise nothing."""
    op, dtypes = gradient.op, [tf.float32, tf.float16] if float16 else [tf.float32]
    if op.type != "MatMul" or op.control_inputs or gradient.dtype not in dtypes or tf.is_tensor(count):
        return []
    sizes = [factor.shape.num_elements() for factor in op.inputs]
    if not all(sizes) or not op.get_attr("transpose_a") or op.get_attr("transpose_b"):
        return []
    kept, size = sum(sizes), gradient.shape.num_elements()
    pays = count > 1 and kept <= size
    fits = kept * count <= _MOST_MEMORY * size
    return [tf.cast(factor, tf.float32) for factor in op.inputs] if pays and fits else []


def total(xs: tf.Tensor, dys: tf.Tensor) -> tf.Tensor:
    """Return the sum of the products, from the rows of all micro-batches."""
    return tf.matmul(xs, dys, transpose_a=True)


def total_of_float16(count: int, xs: tf.Tensor, dys: tf.Tensor) -> tf.Tensor:
    """Like `total`, but a micro-batch's product that overflows must show, or a dynamic loss scale would not see it.

    No element exceeds the product of two columns' norms. Only if that is too large are they multiplied one by one.
    """
    stacks = [tf.reshape(rows, [count, -1, rows.shape[-1]]) for rows in (xs, dys)]

    def add_one(index: tf.Tensor, so_far: tf.Tensor) -> list[tf.Tensor]:
        x, dy = (tf.cast(tf.gather(stacked, index), tf.float16) for stacked in stacks)
        return [index + 1, so_far + tf.cast(tf.matmul(x, dy, transpose_a=True), tf.float32)]

    def one_by_one() -> tf.Tensor:
        zeros = tf.zeros([xs.shape[-1], dys.shape[-1]])
        return tf.while_loop(lambda index, _: index < count, add_one, [0, zeros], parallel_iterations=1)[1]

    x_squared, dy_squared = (tf.reduce_max(tf.reduce_sum(tf.square(stacked), 1)) for stacked in stacks)
    return _compat.cond_as_one_op(x_squared * dy_squared < LARGEST**2, lambda: total(xs, dys), one_by_one)
