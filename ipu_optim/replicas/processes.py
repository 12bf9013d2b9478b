"""One exchange between processes per update, on top of the mean within each."""

from __future__ import annotations

import itertools
import math
from typing import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from ipu_optim.replicas.device import DeviceReplicas

_BUCKET = 2**22
"""Elements per message. Smaller tensors are packed together, and larger ones travel as they are."""
_SAMPLE = 4

_UNEQUAL = (
    "The workers do not start from the same state. Call workers.broadcast() with the variables of the model and "
    "the optimizer, after creating or restoring them."
)
_UNEVEN = "The workers have different numbers of replicas, so examples would weigh unequally. Give each as many IPUs."


class ProcessReplicas:
    """Every process has the same number of replicas of its own, and `total` adds a tensor up over processes."""

    def __init__(
        self,
        local: DeviceReplicas,
        total: Callable[[tf.Tensor], tf.Tensor],
        processes: int,
        weights: Sequence[tf.Variable],
        applied_steps: tf.Variable,
    ) -> None:
        self._total, self._processes, self._local = total, processes, local
        self._weights, self._applied_steps = weights, applied_steps

    def mean(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Also refuses workers that start apart, which equal gradients would never bring together."""
        step = tf.cast(self._applied_steps % 1024, tf.float32)
        sample = tf.concat([tf.cast(tf.reshape(w, [-1])[:_SAMPLE], tf.float32) for w in self._weights], 0)
        replicas = self._local.count()
        *means, mean_step, mean_sample, mean_replicas = packed_mean(
            [*self._local.mean(tensors), step, sample, replicas], self._total, self._processes
        )
        apart = tf.reduce_any(tf.abs(sample - mean_sample) > 1e-5 * tf.abs(mean_sample))
        unequal = tf.not_equal(step, mean_step) | (apart & tf.equal(self._applied_steps, 0))
        checks = [
            tf.debugging.Assert(~unequal, [_UNEQUAL]),
            tf.debugging.Assert(tf.equal(replicas, mean_replicas), [_UNEVEN]),
        ]
        with tf.control_dependencies(checks):
            return [tf.identity(mean) for mean in means]

    def count(self) -> tf.Tensor:
        return self._local.count() * self._processes


def packed_mean(tensors: Sequence[tf.Tensor], total: Callable[[tf.Tensor], tf.Tensor], count: int) -> list[tf.Tensor]:
    """Average over processes in few messages, sent in the same order by all."""
    sizes = [math.prod(tensor.shape) for tensor in tensors]
    means: dict[int, tf.Tensor] = {}
    previous: list[tf.Tensor] = []
    by_dtype = (
        {i: size for i, size in enumerate(sizes) if tensors[i].dtype == dtype} for dtype in (tf.float32, tf.float16)
    )
    for bucket in itertools.chain.from_iterable(map(_buckets, by_dtype)):
        message = tf.concat([tf.reshape(tensors[i], [-1]) for i in bucket], 0)
        is_narrow = message.dtype == tf.float16  # Then the sum might not fit, so each process divides first.
        with tf.control_dependencies(previous):
            previous = [total(message / count if is_narrow else message)]
        parts = tf.split(previous[0] if is_narrow else previous[0] / count, [sizes[i] for i in bucket])
        means.update((i, tf.reshape(part, tensors[i].shape)) for i, part in zip(bucket, parts))
    return [means[i] for i in range(len(tensors))]


def _buckets(sizes: Mapping[int, int]) -> Iterator[list[int]]:
    bucket: list[int] = []
    filled = 0
    for index, size in sizes.items():
        if size >= _BUCKET:
            yield [index]
            continue
        bucket, filled = [*bucket, index], filled + size
        if filled >= _BUCKET:
            yield bucket
            bucket, filled = [], 0
    if bucket:
        yield bucket
