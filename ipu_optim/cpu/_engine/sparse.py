"""The gradient of a 16-bit embedding.

TensorFlow makes such a gradient dense by adding its rows in 16 bits, where a frequent token's row soon stops growing.
An IPU adds the rows straight into the accumulator. So here they are widened first, and then added.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

SIXTEEN_BITS = (tf.float16, tf.bfloat16)


def dense(gradient: Any) -> tf.Tensor:
    """Return a gradient as one tensor, which is float32 if it was added up from 16-bit rows."""
    whole = tf.convert_to_tensor(gradient)
    if whole.dtype not in SIXTEEN_BITS:
        return whole
    if isinstance(gradient, tf.IndexedSlices):
        return _rows(gradient.values, gradient.indices, gradient.dense_shape[0])
    widened = None if tf.executing_eagerly() else _widened(whole)
    return whole if widened is None else widened


def _widened(gradient: tf.Tensor) -> tf.Tensor | None:
    """Build a sum of rows again in float32, or return None if this is none. A tied embedding's is made dense early."""
    op = gradient.op
    if op.type == "UnsortedSegmentSum":
        return _rows(*op.inputs)
    if op.type == "ScatterNd":
        indices, values, shape = op.inputs
        return tf.scatter_nd(indices, tf.cast(values, tf.float32), shape)
    if op.type in ("Identity", "Reshape"):
        inner = _widened(op.inputs[0])
        with tf.control_dependencies(op.control_inputs):
            return None if inner is None else tf.reshape(inner, tf.shape(gradient))
    if op.type == "AddN":
        terms = [_widened(term) for term in op.inputs]
        if any(term is not None for term in terms):
            return tf.add_n([tf.cast(x, tf.float32) if term is None else term for x, term in zip(op.inputs, terms)])
    return None


def _rows(values: tf.Tensor, indices: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return tf.math.unsorted_segment_sum(tf.cast(values, tf.float32), indices, count)
