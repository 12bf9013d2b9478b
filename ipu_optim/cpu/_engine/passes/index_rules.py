"""What XLA makes of an index that is out of range, for each kind of op, as operands that a CPU's kernel accepts.

A read takes the nearest element, a write is dropped, and a label makes its row NaN. Each rule takes the op's settings
and operands. It returns which indices are in range, and a function that gives the operands to use if any is not.
"""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence, Tuple

import tensorflow as tf

Repair = Tuple[tf.Tensor, Callable[[], Sequence[tf.Tensor]]]


class Settings(NamedTuple):
    """The attributes of an op that say which axes it indexes."""

    batch_dims: int
    shrink_axis_mask: int
    new_axis_mask: int
    ellipsis_mask: int


class Rule(NamedTuple):
    check: Callable[..., Repair]
    changes: tuple[int, ...]
    """The positions of the operands that it replaces. The first holds the indices."""
    of_shape: bool = False
    """Whether it takes the shape of the first operand, and not its value."""
    is_slice: bool = False
    """XLA checks a slice whose place it knows as it compiles."""
    noun: str = "index"


def _wide(indices: tf.Tensor) -> tf.Tensor:
    return indices if indices.dtype == tf.int64 else tf.cast(indices, tf.int32)


def _within(indices: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    wide = _wide(indices)
    return (wide >= 0) & (wide < tf.cast(sizes, wide.dtype))


def _nearest(indices: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    wide = _wide(indices)
    return tf.cast(tf.maximum(tf.minimum(wide, tf.cast(sizes, wide.dtype) - 1), 0), indices.dtype)


def _read(indices: tf.Tensor, sizes: tf.Tensor) -> Repair:
    return _within(indices, sizes), lambda: [_nearest(indices, sizes)]


def _gather(settings: Settings, shape: tf.Tensor, indices: tf.Tensor, axis: tf.Tensor | None = None) -> Repair:
    return _read(indices, shape[settings.batch_dims if axis is None else axis])


def _gather_nd(_: Settings, shape: tf.Tensor, indices: tf.Tensor) -> Repair:
    return _read(indices, shape[: tf.shape(indices)[-1]])


def _slice(_: Settings, shape: tf.Tensor, begin: tf.Tensor, size: tf.Tensor) -> Repair:
    return _read(begin, shape - tf.maximum(tf.cast(size, shape.dtype), 0) + 1)


def _pad(_: Settings, value: tf.Tensor, paddings: tf.Tensor) -> Repair:
    """The gradient of a slice pads by where the slice began, so it must move as the slice did."""

    def moved() -> list[tf.Tensor]:
        total = tf.reduce_sum(paddings, 1)
        before = _nearest(paddings[:, 0], total + 1)
        return [tf.stack([before, total - before], 1)]

    return paddings >= 0, moved


def _element(settings: Settings, shape: tf.Tensor, begin: tf.Tensor, *_: tf.Tensor) -> Repair:
    """`x[i]` and its gradient. Each entry of `begin` is for one item of the subscript, and may count from the end."""
    places = tf.range(tf.size(begin))

    def marked(mask: int) -> tf.Tensor:
        return tf.bitwise.right_shift(mask, places) % 2

    takes_axis = 1 - marked(settings.new_axis_mask | settings.ellipsis_mask)
    skipped = tf.cumsum(marked(settings.ellipsis_mask)) * (tf.size(shape) - tf.reduce_sum(takes_axis))
    is_index = marked(settings.shrink_axis_mask) * takes_axis
    sizes = tf.cast(tf.gather(shape, (tf.cumsum(takes_axis, exclusive=True) + skipped) * is_index), begin.dtype)
    nearest = tf.where(is_index > 0, tf.clip_by_value(begin, -sizes, sizes - 1), begin)
    return tf.equal(nearest, begin), lambda: [nearest]


def _rows(value: tf.Tensor, row_shape: tf.Tensor, kept: tf.Tensor) -> tf.Tensor:
    """Return the rows that are kept, of a value with one row for each element of `kept`."""
    shape = tf.concat([[tf.size(kept)], tf.cast(row_shape, tf.int32)], 0)
    return tf.gather(tf.reshape(value, shape), tf.where(tf.reshape(kept, [-1]))[:, 0])


def _updates(updates: tf.Tensor, row_shape: tf.Tensor, kept: tf.Tensor) -> tf.Tensor:
    """Like `_rows`, but one number may stand for all."""
    count = tf.size(kept) * tf.cast(tf.reduce_prod(row_shape), tf.int32)
    return _rows(tf.broadcast_to(tf.reshape(updates, [-1]), [count]), row_shape, kept)


def _scatter(_: Settings, shape: tf.Tensor, indices: tf.Tensor, updates: tf.Tensor) -> Repair:
    kept = _within(indices, shape[0])
    return kept, lambda: [_rows(indices, shape[:0], kept), _updates(updates, shape[1:], kept)]


def _scatter_nd(_: Settings, shape: tf.Tensor, indices: tf.Tensor, updates: tf.Tensor) -> Repair:
    depth = tf.concat([[1], tf.shape(indices)[1:]], 0)[-1]  # These ops read a vector as one index in each element.
    within = _within(indices, shape[:depth])

    def without_others() -> list[tf.Tensor]:
        kept = tf.reduce_all(tf.reshape(within, [-1, depth]), 1)
        return [_rows(indices, [depth], kept), _updates(updates, shape[depth:], kept)]

    return within, without_others


def _scatter_into_zeros(settings: Settings, indices: tf.Tensor, updates: tf.Tensor, shape: tf.Tensor) -> Repair:
    return _scatter_nd(settings, shape, indices, updates)


def _sparse_to_dense(settings: Settings, indices: tf.Tensor, shape: tf.Tensor, *values: tf.Tensor) -> Repair:
    return _scatter_nd(settings, shape, indices, values[0])


def _segments(_: Settings, data: tf.Tensor, ids: tf.Tensor, count: tf.Tensor) -> Repair:
    """A negative id is no mistake here: it asks any device to drop its row."""
    kept = _wide(ids) < tf.cast(count, _wide(ids).dtype)
    return kept, lambda: [tf.where(kept, ids, tf.constant(-1, ids.dtype))]


def _cross_entropy(_: Settings, logits: tf.Tensor, labels: tf.Tensor) -> Repair:
    classes = tf.shape(logits)[-1]
    known = _within(labels, classes)
    nan = tf.constant(float("nan"), logits.dtype)
    return known, lambda: [_nearest(labels, classes), tf.where(known[:, None], logits, nan)]


def _family(prefix: str, endings: str, rule: Rule) -> dict[str, Rule]:
    return {prefix + ending: rule for ending in endings.split()}


RULES = {
    **_family("", "Gather GatherV2 ResourceGather", Rule(_gather, (1,), of_shape=True)),
    **_family("", "GatherNd ResourceGatherNd", Rule(_gather_nd, (1,), of_shape=True)),
    **_family("ResourceScatter", "Add Div Max Min Mul Sub Update", Rule(_scatter, (1, 2), of_shape=True)),
    **_family("ResourceScatterNd", "Add Max Min Sub Update", Rule(_scatter_nd, (1, 2), of_shape=True)),
    **_family("TensorScatter", "Add Max Min Sub Update", Rule(_scatter_nd, (1, 2), of_shape=True)),
    **_family("UnsortedSegment", "Max Min Prod Sum", Rule(_segments, (1,))),
    "ScatterNd": Rule(_scatter_into_zeros, (0, 1)),
    "SparseToDense": Rule(_sparse_to_dense, (0, 2)),
    "SparseSoftmaxCrossEntropyWithLogits": Rule(_cross_entropy, (1, 0), noun="label"),
    "Slice": Rule(_slice, (1,), of_shape=True, is_slice=True),
    "Pad": Rule(_pad, (1,), is_slice=True),
    "StridedSlice": Rule(_element, (1,), of_shape=True, is_slice=True),
    "StridedSliceGrad": Rule(_element, (1,), is_slice=True),
}
