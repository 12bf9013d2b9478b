"""Getting results out of a program."""

from __future__ import annotations

import enum
import weakref
from typing import Any, Iterator, Sequence

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import arguments, host, markers, program, system, verdict


class IPUOutfeedMode(enum.Enum):
    ALL = "all"
    LAST = "get_last"


class IPUOutfeedQueue:
    """Collects what a program enqueues.

    `dequeue` gives each tensor as `[count, replicas, *shape]`. There is no replica axis with one replica,
    and no count axis in the mode `LAST`.
    """

    def __init__(
        self,
        outfeed_mode: IPUOutfeedMode | None = None,
        device_ordinal: int | None = None,
        buffer_depth: int = 3,
        optimise_latency: bool = False,
    ) -> None:
        self._outfeed_mode = outfeed_mode or IPUOutfeedMode.ALL
        if not isinstance(self._outfeed_mode, IPUOutfeedMode):
            raise ValueError(f"outfeed_mode is {outfeed_mode!r}: give IPUOutfeedMode.ALL or IPUOutfeedMode.LAST.")
        if buffer_depth < 1:
            raise ValueError(f"buffer_depth is {buffer_depth}: give at least 1.")
        self._ordinal = arguments.feed_ordinal(device_ordinal)
        self._graphs: weakref.WeakSet[tf.Graph] = weakref.WeakSet()
        self._queue: Any = None
        self._owner: tf.Graph | None = None
        self._specs: Any = None

    @property
    def enqueued(self) -> bool:
        """Whether the current graph, or a function in it, enqueues to this queue."""
        return tf.compat.v1.get_default_graph() in self._graphs

    def enqueue(self, tensors: Any) -> tf.Operation:
        self._check_unused()
        program.expect("An outfeed queue")
        flat = [tf.convert_to_tensor(tensor) for tensor in tf.nest.flatten(tensors)]
        self._open(tf.nest.pack_sequence_as(tensors, [tf.TensorSpec(x.shape, x.dtype) for x in flat]))
        self._graphs.update(_compat.enclosing_graphs())
        _compat.keep_alive(self._queue)
        dropped: Sequence[tf.Tensor] = []
        if self._outfeed_mode is IPUOutfeedMode.LAST:  # The first replica makes room for the new round.
            dropped = self._take(tf.where(tf.equal(markers.replica_index(), 0), self._size(), 0))
        markers.declare(feed_ordinal=self._ordinal)
        refusal = verdict.feed_refusal("outfeed", flat)
        if refusal:
            markers.declare(refusal=refusal)
        with tf.control_dependencies(dropped):
            components = [markers.replica_count(), *flat]
            return tf.raw_ops.QueueEnqueueV2(handle=self._queue.queue_ref, components=components, name=markers.OUTFEED)

    def dequeue(self, wait_for_completion: bool = False) -> Any:
        """Take all that was enqueued so far, in the structure that it was enqueued in."""
        if self._queue is None and tf.executing_eagerly():  # A reader's thread may start before the program.
            return []
        if self._queue is None or self._owner is not _compat.root_graph():
            raise ValueError("Nothing enqueues to this outfeed queue. Build the program before calling dequeue().")
        with tf.device("/device:CPU:0"):
            counts, *flat = self._take(self._size())
            replicas = tf.reduce_max(tf.concat([[1], counts], 0))
            leading = tf.stack([tf.size(counts) // replicas, replicas])[: tf.minimum(replicas, 2)]
            if self._outfeed_mode is IPUOutfeedMode.LAST:
                leading = _unless_empty(tf.size(counts), leading[1:])
            values = [tf.reshape(x, tf.concat([leading, tf.shape(x)[1:]], 0)) for x in flat]
        return tf.nest.pack_sequence_as(self._specs, values)

    @property
    def deleter(self) -> Any:
        """The op that drops what is left in the queue. In eager mode, reading this property does that."""
        return tf.group([] if self._queue is None else self._take(self._size()))

    def __iter__(self) -> Iterator[Any]:
        if not tf.executing_eagerly() or self._outfeed_mode is not IPUOutfeedMode.ALL:
            raise RuntimeError("Only an outfeed in the mode ALL can be iterated, and only eagerly. Use dequeue().")
        return self._elements()

    def _check_unused(self) -> None:
        if self.enqueued and not tf.executing_eagerly():
            raise ValueError("An outfeed queue can be enqueued from one place only. Use a second queue.")

    def _elements(self) -> Iterator[Any]:
        while self._queue is not None and self._size() > 0:
            for values in zip(*tf.nest.flatten(self.dequeue())):
                yield tf.nest.pack_sequence_as(self._specs, list(values))

    def _open(self, specs: Any) -> None:
        """Create the queue, which lives beside the variables: in the outermost graph, or eagerly."""
        if self._queue is not None and self._owner is _compat.root_graph():
            if tf.nest.flatten(specs) != tf.nest.flatten(self._specs):
                raise ValueError(f"This outfeed queue holds {self._specs}, not {specs}. Use a second queue.")
            return
        flat = [tf.TensorSpec([], tf.int32), *tf.nest.flatten(specs)]
        if any(spec.shape.rank is None for spec in flat):
            raise ValueError(f"An outfeed needs static shapes, but it is given {specs}. Use tf.ensure_shape.")
        kind = tf.queue.FIFOQueue if all(s.shape.is_fully_defined() for s in flat) else tf.queue.PaddingFIFOQueue
        with tf.init_scope(), tf.device("/device:CPU:0"):
            name = None if tf.executing_eagerly() else system.unique_name("outfeed")
            queue = kind(-1, [s.dtype for s in flat], [s.shape for s in flat], shared_name=name)
        self._owner, self._specs, self._queue = _compat.root_graph(), specs, queue  # A reader looks at the last.

    def _size(self) -> tf.Tensor:
        return tf.raw_ops.QueueSizeV2(handle=self._queue.queue_ref)

    def _take(self, count: tf.Tensor) -> Sequence[tf.Tensor]:
        return tf.raw_ops.QueueDequeueManyV2(handle=self._queue.queue_ref, n=count, component_types=self._queue.dtypes)


def _unless_empty(count: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    message = "The outfeed queue has no last value. Run the program before dequeuing."
    checked = tf.cond(count > 0, lambda: tf.constant(True), lambda: host.fail("FailedPreconditionError", message))
    with tf.control_dependencies([checked]):
        return tf.identity(value)
