"""Feeding a dataset to a program."""

from __future__ import annotations

import warnings
from typing import Any

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import arguments, host, markers, program, verdict
from ipu_optim.errors import IpuWarning

_DRY = (
    "The dataset of the infeed ran out, which aborts the process on an IPU. One run reads gradient_accumulation_count "
    "* repeat_count * replicas elements: call dataset.repeat(), or run fewer steps."
)


class IPUInfeedQueue:
    """Gives a pipeline or loop one element per micro-batch. Element k goes to replica k mod R."""

    def __init__(
        self,
        dataset: tf.data.Dataset,
        device_ordinal: int | None = None,
        prefetch_depth: int | None = None,
        optimise_latency: bool = False,
    ) -> None:
        if not hasattr(dataset, "element_spec"):
            raise TypeError(f"dataset must be a tf.data.Dataset, not a {type(dataset).__name__}.")
        for spec in tf.nest.flatten(dataset.element_spec):
            if not isinstance(spec, tf.TensorSpec) or not spec.shape.is_fully_defined():
                raise ValueError(
                    f"An infeed needs dense tensors of static shape, but the dataset has {spec}. Batch with "
                    "drop_remainder=True, and pad sequences to one length."
                )
        if not 0 <= (prefetch_depth or 0) <= 255:
            raise ValueError(f"prefetch_depth is {prefetch_depth}: give 1 to 255.")
        self._ordinal = arguments.feed_ordinal(device_ordinal)
        dataset = _compat.without_tuning_thread(dataset)
        self._dataset, self._initialized, self.dequeued = dataset, False, False
        self._refusal = verdict.feed_refusal("infeed", tf.nest.flatten(dataset.element_spec))
        self._in_graph = not (tf.executing_eagerly() or tf.inside_function())
        with tf.device("/device:CPU:0"):
            self._iterator = tf.compat.v1.data.make_initializable_iterator(dataset) if self._in_graph else iter(dataset)
            self._deleter = self._restart(dataset.take(0)) if self._in_graph else None

    @property
    def initializer(self) -> Any:
        """The op that starts the dataset. In eager mode, reading this property starts it."""
        again, self._initialized = self._initialized, True
        if self._refusal:
            return host.fail(*self._refusal)
        if not self._in_graph:
            return self._restart(self._dataset) if again or self.dequeued else None
        if again:
            raise ValueError("In graph mode an infeed's initializer can be read only once. Keep it in a variable.")
        return self._iterator.initializer

    @property
    def deleter(self) -> Any:
        """The op that lets go of the dataset's buffers. In eager mode, reading this property does that."""
        return self._deleter if self._in_graph else self._restart(self._dataset.take(0))

    @property
    def number_of_tuple_elements(self) -> int:
        return sum(map(len, arguments.spread(self._dataset.element_spec)))

    def _restart(self, dataset: tf.data.Dataset) -> Any:
        return _compat.restart_iterator(self._iterator, dataset)

    def _dequeue(self) -> Any:
        if not (self._initialized or self._in_graph or self.dequeued):
            message = "On an IPU an infeed gives nothing until it is started. Read infeed_queue.initializer first."
            warnings.warn(message, IpuWarning, stacklevel=2)
        program.expect("An infeed queue")
        self.dequeued = True
        markers.declare(feed_ordinal=self._ordinal)
        if self._refusal:
            markers.declare(refusal=self._refusal)
        # Not an OutOfRangeError: training loops take that for the end of an epoch, and no IPU raises it.
        element = _compat.next_as_optional(self._iterator)
        with tf.control_dependencies([tf.raw_ops.Assert(condition=element.has_value(), data=[_DRY])]):
            return element.get_value()
