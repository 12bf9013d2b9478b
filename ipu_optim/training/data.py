"""From a task's examples to the micro-batches of one worker, starting anywhere in a run.

An infeed reads ahead and cannot be saved. So the order of the examples is a function of the seed and the
epoch alone, and the position in the data is one number: how many examples the run has used.
"""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim import _compat, schema
from ipu_optim.device.numbers import FEED_TYPES
from ipu_optim.errors import ConfigError
from ipu_optim.training.task import Task

_SHUFFLE_BUFFER = 10_000
_PROBED_EXAMPLES = 64
_PREFETCH = 16


class Share(NamedTuple):
    """One worker's share of each round of micro-batches."""

    worker: int
    workers: int
    replicas: int
    """Of each worker."""


class Data:
    """Each element of a stream is flat: a seed, and then the tensors of a micro-batch."""

    def __init__(self, task: Task, seed: int, share: Share, validation_steps: int | None) -> None:
        self._seed, self._share, self._batch_size = seed, share, task.batch_size
        self._train = _as_dataset("Task.train", task.train)
        self.num_examples = _size("Task.train", self._train, task.num_examples)
        self._train = self._train.apply(tf.data.experimental.assert_cardinality(self.num_examples))
        usual = _SHUFFLE_BUFFER if _is_dataset(task.train) else self.num_examples
        self._buffer = usual if task.shuffle_buffer is None else task.shuffle_buffer
        self.repeats_itself = _repeats_itself(self._train)
        self.element_spec = self._train.batch(task.batch_size, drop_remainder=True).element_spec
        self.validation_batches = 0
        if task.validation is not None:
            self._set_up_validation(_as_dataset("Task.validation", task.validation), validation_steps)

    def training(self, position: int) -> tf.data.Dataset:
        """Return the endless stream that follows the first `position` examples."""

        def epoch(number: tf.Tensor) -> tf.data.Dataset:
            return _shuffled(self._train, self._buffer, self._seed, number + 1) if self._buffer > 1 else self._train

        # A dataset that shuffles itself reaches an epoch's order only by going through the earlier ones.
        first = position // self.num_examples if self.repeats_itself else 0
        examples = tf.data.Dataset.range(first, 2**62).flat_map(epoch).skip(position - first * self.num_examples)
        batches = examples.batch(self._batch_size, drop_remainder=True).enumerate(position // self._batch_size)
        return self._finish(batches.shard(self._share.workers, self._share.worker)).prefetch(_PREFETCH)

    @property
    def validation_rounds(self) -> int:
        """How many micro-batches each replica validates on. The last round is filled up with the first ones."""
        return -(-self.validation_batches // (self._share.workers * self._share.replicas))

    def validation(self) -> tf.data.Dataset:
        count = self.validation_rounds * self._share.workers * self._share.replicas
        batches = self._validation.repeat().take(count).enumerate()
        return self._finish(batches.shard(self._share.workers, self._share.worker)).repeat()

    def validation_shares(self) -> np.ndarray:
        """Say how much each of this worker's validation micro-batches counts: 1 if it is whole, and 0 as filling."""
        worker, workers, replicas = self._share
        filling = self.validation_rounds * workers * replicas - self.validation_batches
        return np.pad(self._validation_shares, (0, filling))[worker::workers]

    def _set_up_validation(self, dataset: tf.data.Dataset, steps: int | None) -> None:
        if steps:
            dataset = dataset.take(steps * self._batch_size)
            dataset = dataset if _repeats_itself(dataset) else _pinned(dataset)
        whole, rest = divmod(_size("Task.validation", dataset), self._batch_size)
        parts = _divided(rest, self._batch_size)
        self._validation_shares = np.array([1.0] * whole + [len(part) / self._batch_size for part in parts])
        self.validation_batches = len(self._validation_shares)
        self._validation = dataset.batch(self._batch_size, drop_remainder=not rest)
        if rest:
            self._validation = _filled(self._validation, self._batch_size, whole, parts)
        self.validation_spec = self._validation.element_spec

    def _finish(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        def flatten(number: tf.Tensor, batch: Any) -> tuple[tf.Tensor, ...]:
            return (tf.stack([self._seed, tf.cast(number % 2**31, tf.int32)]), *tf.nest.flatten(batch))

        return batches.map(flatten)


def _shuffled(dataset: tf.data.Dataset, buffer: int, seed: int, epoch: tf.Tensor) -> tf.data.Dataset:
    """Like `dataset.shuffle`, which mixes in the global seed, and fails on a tensor if that is 0."""
    specs = tf.nest.flatten(dataset.element_spec)
    variant = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(dataset),
        buffer_size=buffer,
        seed=seed,
        seed2=epoch,
        reshuffle_each_iteration=False,
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
    )
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def _divided(count: int, batch_size: int) -> list[range]:
    """Cut `count` examples into runs whose lengths divide a micro-batch."""
    parts: list[range] = []
    start = 0
    while start < count:
        length = next(n for n in range(count - start, 0, -1) if batch_size % n == 0)
        parts.append(range(start, start + length))
        start += length
    return parts


def _filled(batches: tf.data.Dataset, batch_size: int, whole: int, parts: Sequence[range]) -> tf.data.Dataset:
    """Replace the short batch that follows the `whole` ones with a full batch for each of its `parts`.

    An IPU compiles one shape, and a stage may return only the mean, from which no padding could be taken out again.
    But a batch that holds each example of a part equally often has the mean of that part.
    """
    repeated = np.array([np.resize(part, batch_size) for part in parts], np.int32)

    def fill(number: tf.Tensor, batch: Any) -> tf.data.Dataset:
        rows = tf.cond(number < whole, lambda: tf.range(batch_size)[None], lambda: tf.constant(repeated))
        rows = tf.ensure_shape(rows, [None, batch_size])
        return tf.data.Dataset.from_tensor_slices(tf.nest.map_structure(lambda x: tf.gather(x, rows), batch))

    return batches.enumerate().flat_map(fill)


def _pinned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Keep the examples of one pass in memory, so that every validation sees the same ones."""
    cached = dataset.cache()
    _count(cached)
    return cached


def _count(dataset: tf.data.Dataset) -> int:
    return int(_compat.without_tuning_thread(dataset).reduce(np.int64(0), lambda count, _: count + 1))


def _is_dataset(source: Any) -> bool:
    return hasattr(source, "element_spec")


def _as_dataset(key: str, source: Any) -> tf.data.Dataset:
    try:
        dataset = source if _is_dataset(source) else tf.data.Dataset.from_tensor_slices(_narrowed(source))
    except (TypeError, ValueError, IndexError) as error:
        raise ConfigError(f"{key}: give a dataset, or a tuple or dict of arrays of one length ({error}).") from error
    for spec in tf.nest.flatten(dataset.element_spec):
        if not isinstance(spec, tf.TensorSpec) or not spec.shape.is_fully_defined():
            raise ConfigError(f"{key} has {spec}, but an IPU needs dense examples of one shape. Pad them.")
        if spec.dtype.name not in FEED_TYPES:
            raise ConfigError(
                f"{key} has {spec.dtype.name}, but an infeed carries only {', '.join(FEED_TYPES)}. Cast it."
            )
    return dataset


def _narrowed(source: Any) -> Any:
    """Give arrays of NumPy's default types the 32 bits that an IPU has, unless integers would change."""
    if isinstance(source, Mapping):
        return {key: _narrowed(part) for key, part in source.items()}
    if isinstance(source, tuple):
        return tuple(map(_narrowed, source))
    array = np.asarray(source)
    if array.dtype == np.int64 and (array == array.astype(np.int32)).all():
        return array.astype(np.int32)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def _size(key: str, dataset: tf.data.Dataset, stated: int | None = None) -> int:
    size = int(dataset.cardinality())
    if size == tf.data.INFINITE_CARDINALITY:
        raise ConfigError(f"{key} never ends. Give one epoch, without repeat(): the trainer repeats it.")
    if size == tf.data.UNKNOWN_CARDINALITY:
        size = stated or _count(dataset)
    if size == 0:
        raise ConfigError(f"{key} has no examples. Check its files and filters.")
    if stated not in (None, size):
        schema.refuse("Task.num_examples", stated, f"{key} has {size} examples. Correct it, or leave it out.")
    return size


def _repeats_itself(dataset: tf.data.Dataset) -> bool:
    """Whether two passes over a dataset start with the same examples."""

    probe = _compat.without_tuning_thread(dataset.take(_PROBED_EXAMPLES))

    def start() -> list[Any]:
        examples = [tensor.numpy() for tensor in tf.nest.flatten(list(probe))]
        return [np.asarray(example).tobytes() for example in examples]

    return start() == start()
