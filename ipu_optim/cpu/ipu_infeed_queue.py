"""Feeding a dataset to a program."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import arguments, host, markers, program, system, verdict
from ipu_optim.cpu._engine.preconditions import Precondition

_DRY = (
    "The dataset of the infeed ran out, which aborts the process on an IPU. One run reads gradient_accumulation_count "
    "* repeat_count * replicas elements: call dataset.repeat(), or run fewer steps."
)
_NOT_STARTED = "The infeed was not started. Run infeed_queue.initializer first; in eager mode, reading it does that."
_OTHER_REPLICAS = (
    "The infeed has served a program with another number of replicas. Give each such program its own infeed."
)


class _Use:
    """What the host knows of an infeed. Ops hold on to this, so it holds neither the dataset nor a graph."""

    def __init__(self) -> None:
        self._is_started = False
        self._replicas: int | None = None
        self.preconditions = [
            Precondition(lambda _: self._is_started, _NOT_STARTED),
            Precondition(self._serves, _OTHER_REPLICAS),
        ]

    def start(self) -> None:
        self._is_started, self._replicas = True, None

    def stop(self) -> bool:
        """Return whether it had been started."""
        was_started, self._is_started = self._is_started, False
        return was_started

    def _serves(self, replicas: int) -> bool:
        self._replicas = self._replicas or replicas
        return self._replicas == replicas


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
        self._ordinal, self._name = arguments.feed_ordinal(device_ordinal), system.unique_name("infeed")
        dataset = _compat.without_tuning_thread(dataset)
        self._dataset, self._initialized, self.dequeued = dataset, False, False
        self._refusal = verdict.feed_refusal("infeed", tf.nest.flatten(dataset.element_spec))
        self._in_graph = not (tf.executing_eagerly() or tf.inside_function())
        with tf.device("/device:CPU:0"):
            self._iterator = tf.compat.v1.data.make_initializable_iterator(dataset) if self._in_graph else iter(dataset)
            self._use = _Use()
            if self._in_graph:  # An estimator asks for these once the graph is closed.
                self._initializer = tf.group(self._iterator.initializer, host.run(self._use.start))
                self._deleter = tf.group(self._restart(dataset.take(0)), self._stopped_in_graph())

    @property
    def initializer(self) -> Any:
        """The op that starts the dataset. In eager mode, reading this property starts it."""
        again, self._initialized = self._initialized, True
        if self._refusal:
            return host.fail(*self._refusal)
        if not self._in_graph:
            self._use.start()
            return self._restart(self._dataset) if again or self.dequeued else None
        if again:
            raise ValueError("In graph mode an infeed's initializer can be read only once. Keep it in a variable.")
        return self._initializer

    @property
    def deleter(self) -> Any:
        """The op that lets go of the dataset's buffers. In eager mode, reading this property does that."""
        if self._in_graph:
            return self._deleter
        return self._restart(self._dataset.take(0)) if self._use.stop() else host.fail("NotFoundError", _NOT_STARTED)

    @property
    def number_of_tuple_elements(self) -> int:
        return sum(map(len, arguments.spread(self._dataset.element_spec)))

    def _restart(self, dataset: tf.data.Dataset) -> Any:
        return _compat.restart_iterator(self._iterator, dataset)

    def _stopped_in_graph(self) -> tf.Tensor:
        was_started = tf.numpy_function(self._use.stop, [], tf.bool)
        return tf.cond(was_started, lambda: tf.identity(True), lambda: host.fail("NotFoundError", _NOT_STARTED))

    def _dequeue(self) -> Any:
        for precondition in self._use.preconditions:
            precondition.require()
        program.expect("An infeed queue")
        self.dequeued = True
        _compat.keep_alive(self._iterator)
        markers.declare(feed_ordinal=self._ordinal, infeed=self._name)
        if self._refusal:
            markers.declare(refusal=self._refusal)
        # Not an OutOfRangeError: training loops take that for the end of an epoch, and no IPU raises it.
        element = _compat.next_as_optional(self._iterator)
        check = tf.raw_ops.Assert(condition=element.has_value(), data=[_DRY], name=markers.OWN_CHECK)
        with tf.control_dependencies([check]):
            return element.get_value()
