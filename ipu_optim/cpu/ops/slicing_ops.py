"""Copying runs of rows whose places are only known at run time."""

from __future__ import annotations

import warnings
from typing import Any

import tensorflow as tf

from ipu_optim.errors import IpuWarning

_UNUSED_ROWS = (
    "With zero_unused=False, Graphcore's gradient of sequence_slice holds the values of src in the rows that were not "
    "copied, where it should hold zeros. Pass zero_unused=True, and choose between that result and dst with tf.where."
)


def sequence_slice(
    dst: Any, src: Any, num_elems: Any, src_offsets: Any, dst_offsets: Any, zero_unused: bool
) -> tf.Tensor:
    """Return `dst` with `num_elems[i]` rows from `src_offsets[i]` on put at `dst_offsets[i]`, for each `i`.

    As in the SDK, only `src` has a gradient, which is the same copy in the other direction.
    """
    dst, src = tf.convert_to_tensor(dst), tf.convert_to_tensor(src)
    counts, sources, targets = (tf.cast(each, tf.int32) for each in (num_elems, src_offsets, dst_offsets))
    if counts.shape.rank != 1 or counts.shape[0] == 0 or not counts.shape == sources.shape == targets.shape:
        raise ValueError("num_elems, src_offsets and dst_offsets must be vectors of one length, which is not 0.")
    if src.shape[1:] != dst.shape[1:]:
        raise ValueError(f"src is {src.shape} and dst is {dst.shape}: give them rows of one shape.")

    @tf.custom_gradient
    def copied(rows: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            if not zero_unused:
                warnings.warn(_UNUSED_ROWS, IpuWarning, stacklevel=2)
            return _copied(rows, tf.convert_to_tensor(upstream), counts, targets, sources, zero_unused)

        return _copied(dst, rows, counts, sources, targets, zero_unused), gradient

    return copied(src)


def _copied(
    dst: tf.Tensor, src: tf.Tensor, counts: tf.Tensor, sources: tf.Tensor, targets: tf.Tensor, zero_unused: bool
) -> tf.Tensor:
    within = tf.range(tf.shape(dst)[0]) - targets[:, None]
    taken = tf.reduce_max(tf.where((within >= 0) & (within < counts[:, None]), sources[:, None] + within, -1), 0)
    is_written = tf.reshape(taken >= 0, [-1] + [1] * (dst.shape.rank - 1))
    rows = tf.gather_nd(src, tf.clip_by_value(taken, 0, tf.shape(src)[0] - 1)[:, None])
    return tf.ensure_shape(tf.where(is_written, rows, tf.zeros_like(dst) if zero_unused else dst), dst.shape)
