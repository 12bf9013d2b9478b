"""Embedding tables that stay on the host, and that train by plain SGD as their lookups are differentiated.

All replicas share one table, so each adds its update: a sum, whatever the optimizer does with the other weights.
"""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Iterator

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import accumulation, dataflow, markers, program, system
from ipu_optim.cpu._engine.preconditions import Precondition
from ipu_optim.errors import IpuWarning

v1 = tf.compat.v1

_OVERLAPS = (
    "On an IPU the micro-batches of this pipeline overlap, so a lookup in {} misses the updates of those just before "
    "it. Here it sees them all. Use HostEmbeddingSGDGAOptimizerSpec, which updates between windows on both."
)

_registered: set[str] = set()


class HostEmbeddingOptimizerSpec:
    """SGD, applied as soon as a lookup's gradient is known. A rate of 0 trains nothing."""

    def __init__(self, learning_rate: float, optimizer_name: str | None = None) -> None:
        if optimizer_name not in (None, "SGD", "SGD+GA"):
            raise ValueError(f"optimizer_name is {optimizer_name!r}: a host embedding has only 'SGD' and 'SGD+GA'.")
        self._learning_rate, self._accumulates = learning_rate, optimizer_name == "SGD+GA"

    def get_learning_rate(self) -> float:
        return self._learning_rate


class HostEmbeddingSGDGAOptimizerSpec(HostEmbeddingOptimizerSpec):
    """SGD over the sum of a window's gradients. The window is that of the pipeline or of the accumulating optimizer."""

    def __init__(self, learning_rate: float, accumulation_factor: int) -> None:
        super().__init__(learning_rate, "SGD+GA" if accumulation_factor > 1 else None)
        self._accumulation_factor = accumulation_factor

    def get_accumulation_factor(self) -> int:
        return self._accumulation_factor


class HostEmbedding:
    """A table of one row for each token. As in the SDK it needs graph mode, and `register` around each run.

    A program cannot write to a reference variable here. So if `embedding_tensor` is one, it gets its updates as
    `register` ends.
    """

    def __init__(
        self,
        name: str,
        embedding_tensor: tf.Variable,
        partition_strategy: str = "TOKEN",
        optimizer_spec: HostEmbeddingOptimizerSpec | None = None,
    ) -> None:
        if _compat.root_graph() is None:
            raise RuntimeError("A host embedding needs graph mode, as in the SDK. Build it in a tf.Graph.")
        if not isinstance(embedding_tensor, tf.Variable) or embedding_tensor.shape.rank != 2:
            raise ValueError(f"embedding_tensor is {embedding_tensor!r}: give a variable of two axes.")
        if not isinstance(optimizer_spec, (HostEmbeddingOptimizerSpec, type(None))):
            raise ValueError(f"optimizer_spec is {optimizer_spec!r}: give a HostEmbeddingOptimizerSpec, or None.")
        if partition_strategy not in ("TOKEN", "ENCODING"):
            raise ValueError(f"partition_strategy is {partition_strategy!r}: give 'TOKEN' or 'ENCODING'.")
        self._name, self._given = name, embedding_tensor
        self._spec = optimizer_spec or HostEmbeddingOptimizerSpec(0)
        self._start: list[tf.Operation] = []
        self._end: list[tf.Operation] = []
        self._table = embedding_tensor
        with tf.init_scope(), tf.device("/device:CPU:0"):
            if not hasattr(embedding_tensor, "handle"):
                self._table = self._scratch(tf.identity(embedding_tensor))
                self._end.append(v1.assign(embedding_tensor, self._table).op)
            zeros = tf.zeros(self._table.shape, self._table.dtype)
            self._pending = self._scratch(zeros) if self._spec._accumulates else None
        dataflow.put_on_host(filter(lambda each: each is not None, (self._table, self._pending)))
        message = f"The host embedding {name} is not registered. Run this in `with embedding.register(session):`."
        self._is_registered = Precondition(lambda _: name in _registered, message)

    def get_embedding_tensor(self) -> tf.Variable:
        return self._given

    def register(self, session: Any = None) -> contextlib.AbstractContextManager[HostEmbedding]:
        if session is None:
            raise ValueError("HostEmbedding.register needs the session that runs the program.")
        return self._registered_in(session)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("A HostEmbedding cannot be called. Use `with embedding.register(session):`.")

    def lookup(self, indices: tf.Tensor, clip_indices: bool = True) -> tf.Tensor:
        """Return the rows at `indices`, along a new last axis."""
        if not program.is_tracing():
            raise NotImplementedError("The CPU fallback looks up a host embedding only in ipu_compiler.compile.")
        if indices.dtype != tf.int32:
            raise TypeError(f"The indices of a host embedding are {indices.dtype.name}. Cast them to int32.")
        self._is_registered.require()
        tokens, width = self._table.shape
        flat = tf.reshape(tf.clip_by_value(indices, 0, tokens - 1) if clip_indices else indices, [-1])
        rows = tf.stop_gradient(self._table.sparse_read(flat))
        rows = self._trained(rows, flat) if self._spec.get_learning_rate() else rows
        return tf.reshape(rows, [*indices.shape, width])

    def _scratch(self, value: tf.Tensor) -> tf.Variable:
        """Return a variable that no checkpoint holds, and that takes this value as `register` begins."""
        variable = v1.Variable(value, trainable=False, collections=[], use_resource=True)
        self._start.append(variable.assign(value, read_value=False))
        return variable

    @contextlib.contextmanager
    def _registered_in(self, session: Any) -> Iterator[HostEmbedding]:
        if self._name in _registered:
            message = f"A host embedding named {self._name} is registered already. Give each its own name."
            raise tf.errors.FailedPreconditionError(None, None, message)
        session.run(self._start)
        _registered.add(self._name)
        try:
            yield self
        finally:
            _registered.remove(self._name)
            session.run(self._end)

    def _trained(self, rows: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        """As in the SDK, the rows depend on a trainable scalar, so that an optimizer asks for their gradient."""
        with v1.variable_scope(self._name, reuse=v1.AUTO_REUSE):
            dummy = v1.get_variable("__dummy", [], rows.dtype)

        @tf.custom_gradient
        def looked_up(scalar: tf.Tensor) -> tuple[tf.Tensor, Any]:
            def gradient(upstream: Any) -> tf.Tensor:
                update = -self._spec.get_learning_rate() * tf.convert_to_tensor(upstream)
                with tf.control_dependencies([self._add(_of_all_replicas(indices), _of_all_replicas(update))]):
                    return tf.zeros([], rows.dtype)

            return rows + tf.raw_ops.ZerosLike(x=scalar), gradient

        return looked_up(tf.convert_to_tensor(dummy))

    def _add(self, indices: tf.Tensor, rows: tf.Tensor) -> tf.Operation:
        def add_to(variable: tf.Variable) -> tf.Operation:
            return tf.raw_ops.ResourceScatterAdd(resource=variable.handle, indices=indices, updates=rows)

        if self._pending is None:
            schedules = [getattr(graph, system.SCHEDULE, "Sequential") for graph in _compat.enclosing_graphs()]
            if set(schedules) != {"Sequential"}:
                warnings.warn(_OVERLAPS.format(self._name), IpuWarning, stacklevel=2)
            return add_to(self._table)
        is_deferred = accumulation.defer(self._apply_pending)
        return tf.group(tf.cond(is_deferred, lambda: add_to(self._pending), lambda: add_to(self._table)))

    def _apply_pending(self) -> None:
        pending: tf.Variable = self._pending
        self._table.assign_add(pending, read_value=False)
        pending.assign(tf.zeros(pending.shape, pending.dtype), read_value=False)


def create_host_embedding(
    name: str,
    shape: Any,
    dtype: Any,
    partition_strategy: str = "TOKEN",
    optimizer_spec: HostEmbeddingOptimizerSpec | None = None,
    initializer: Any = None,
) -> HostEmbedding:
    """Make a table of zeros, or of the value of `initializer`."""
    with tf.device("/device:CPU:0"):
        value = tf.zeros(shape, dtype) if initializer is None else initializer
        table = v1.Variable(value, trainable=False, name=name, use_resource=True)
    return HostEmbedding(name, table, partition_strategy, optimizer_spec)


def _of_all_replicas(value: tf.Tensor) -> tf.Tensor:
    """Join each replica's value along the first axis. Their number is only known once the system is configured."""
    shape = tf.concat([[markers.replica_count()], tf.shape(value)], 0)
    joined = markers.replica_sum(tf.scatter_nd([[markers.replica_index()]], value[None], shape), None)
    return tf.reshape(joined, [-1, *value.shape[1:]])
