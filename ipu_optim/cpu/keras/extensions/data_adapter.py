"""The data of one `fit`, `evaluate` or `predict`, checked against what an infeed needs and divided among replicas."""

from __future__ import annotations

from typing import Any, Iterator

import tensorflow as tf

from ipu_optim.cpu._compat import keras_loops

_SHORT = "Call repeat() on the dataset, or run fewer steps."


class IPUDataHandler:
    """`steps_per_epoch` counts batches over all replicas. `inferred_steps` and `steps_per_execution` count for one."""

    def __init__(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        batch_size: int | None = None,
        steps_per_epoch: int | None = None,
        initial_epoch: int = 0,
        epochs: int = 1,
        shuffle: Any = False,
        class_weight: Any = None,
        *,
        steps_per_execution: Any = None,
        replication_factor: int | None = 1,
    ) -> None:
        self._epochs = range(initial_epoch, epochs)
        options = {"sample_weight": sample_weight, "batch_size": batch_size, "shuffle": shuffle}
        batches = keras_loops.batches_of(x, y, len(self._epochs), steps_per_epoch, class_weight=class_weight, **options)
        if batches is None:
            raise ValueError(
                f"An IPU must know the shapes of its data, which a {type(x).__name__} does not tell. Give arrays, or a "
                "dataset such as tf.data.Dataset.from_generator makes."
            )
        if batches.has_partial:
            raise ValueError(
                f"The last batch is smaller than the others, which have {batches.size} examples. Choose a batch_size "
                "that divides the data, or pad or cut the data."
            )
        self._adapter, self._steps_per_epoch = batches, steps_per_epoch
        self.dataset, self.restarts = _without_float64(batches.dataset), batches.should_recreate_iterator()
        self.steps_per_execution_value = 1 if steps_per_execution is None else int(steps_per_execution)
        self.inferred_steps = 0
        if replication_factor is not None:
            self.set_replication_factor(replication_factor)

    @property
    def element_spec(self) -> Any:
        return self.dataset.element_spec

    def set_replication_factor(self, value: int) -> None:
        """Divide the steps among so many replicas. What is left over is dropped."""
        total = self._adapter.per_epoch if self._steps_per_epoch is None else int(self._steps_per_epoch)
        if total is None or total < 0:
            raise ValueError("An IPU must know how many batches there are. Give steps_per_epoch, or steps.")
        steps, dropped = divmod(total, value)
        if not steps:
            raise ValueError(f"There are {total} batches for {value} replica(s). Give at least one for each.")
        epochs = 1 if self.restarts else len(self._epochs)
        available = int(self.dataset.cardinality())
        if 0 <= available < steps * value * epochs:
            raise ValueError(f"This needs {steps * value * epochs} batches, but the dataset has {available}. {_SHORT}")
        if steps < self.steps_per_execution_value:
            tf.get_logger().warning("Each replica has only %d steps, so steps_per_execution is cut to that.", steps)
            self.steps_per_execution_value = steps
        if steps % self.steps_per_execution_value:
            raise ValueError(
                f"steps_per_execution is {self.steps_per_execution_value}, which does not divide the {steps} steps of "
                f"a replica ({total} batches, {value} replica(s)). Change it, or the number of steps."
            )
        if dropped:
            tf.get_logger().warning("%d of %d batches are dropped, to give %d replicas as many.", dropped, total, value)
        self.inferred_steps = steps

    def enumerate_epochs(self) -> Iterator[tuple[int, Any]]:
        """Yield each epoch's number, with an iterator over its batches."""
        iterator = None
        for epoch in self._epochs:
            if iterator is None or self.restarts:
                iterator = iter(self.dataset)
            yield epoch, iterator

    def steps(self) -> range:
        """Return the first step of each execution in an epoch."""
        return range(0, self.inferred_steps, self.steps_per_execution_value)


def _without_float64(dataset: tf.data.Dataset) -> tf.data.Dataset:
    specs = tf.nest.flatten(dataset.element_spec)
    for spec in specs:
        if not isinstance(spec, tf.TensorSpec) or not spec.shape.is_fully_defined():
            raise ValueError(
                f"An IPU needs dense tensors of static shape, but the data have {spec}. Batch with "
                "drop_remainder=True, and pad sequences to one length."
            )
    if all(spec.dtype != tf.float64 for spec in specs) or not keras_loops.casts_inputs():
        return dataset

    def narrowed(*parts: Any) -> Any:
        flat = [tf.cast(x, tf.float32) if x.dtype == tf.float64 else x for x in tf.nest.flatten(parts)]
        return tf.nest.pack_sequence_as(dataset.element_spec, flat)

    return dataset.map(tf.autograph.experimental.do_not_convert(narrowed))
