"""What a step asks of the place where it will run."""

from __future__ import annotations

import abc
from typing import Any, Callable, ClassVar, ContextManager, Iterable, NamedTuple

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.backend import api
from ipu_optim.targets import skipping

HIDDEN_OVERFLOW = (
    "A dynamic loss scale needs to see float16 overflow, but {}. Use loss_scale='auto', or "
    "call ipu_optim.expose_overflow(config) on the IPUConfig before building the program."
).format


class Accumulation(NamedTuple):
    """How the gradients that reach `apply_gradients` were accumulated. None stands for unknown."""

    count: Any = None
    method: str | None = None
    shards_state: bool = False
    by_keras: bool = False
    """Whether a Keras model accumulates, whose settings a message must then name."""
    serial: int = 1
    """A pipeline's `batch_serialization_iterations`. It accumulates that many times its count."""
    sharded_from: int | None = None
    """The bytes from which a slot is sharded over replicas, if any is."""


class Target(abc.ABC):
    is_ipu: ClassVar[bool] = False
    """Whether Graphcore's compiler takes the ops. Otherwise a CPU runs them."""
    skips_by_selection: ClassVar[bool] = False

    def only_if(self, condition: Any, action: Callable[[], tf.Tensor], inputs: Iterable[Any]) -> Any:
        """Return an op after which `action` has changed variables only if `condition` holds.

        `inputs` are the tensors that it captures, among them the handles of those variables.
        """
        if self.skips_by_selection:
            return skipping.by_selection(action, [(condition, handle) for handle in inputs])
        return skipping.by_branch(action, condition)

    def report(self, condition: Any, message: str, value: Any) -> Any:
        """Return an op that tells the host `message` and `value` whenever `condition` holds, on all replicas alike."""

        def tell() -> Any:
            with tf.control_dependencies([self.tell(message, value)]):
                return tf.identity(True)

        return skipping.by_branch(tell, self.assume_equal(condition) if self.is_ipu else condition)

    def as_gradient(self, value: Any) -> Any:
        """Return an output of the last stage in a form that a pipeline accumulates. Call it after taking gradients."""
        return value

    @abc.abstractmethod
    def accumulation(self, callers: _compat.Callers) -> Accumulation | None:
        """Describe the pipeline or accumulation wrapper whose weight update is being traced, if there is one."""

    @abc.abstractmethod
    def tell(self, message: str, value: Any) -> Any:
        """Return an op that shows a message and a number to the user."""

    @abc.abstractmethod
    def require_visible_overflow(self) -> None:
        """Refuse the program that is being traced, if it has float16 values whose overflow cannot be seen."""

    @abc.abstractmethod
    def rounds_stochastically(self) -> bool:
        """Whether the update is known to run on an IPU that is configured so."""

    @abc.abstractmethod
    def outlined(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Let calls of a function share their code."""

    @abc.abstractmethod
    def rounding_to_nearest(self) -> ContextManager[None]:
        """Turn any stochastic rounding off for the ops that are built inside."""

    @abc.abstractmethod
    def assume_equal(self, tensor: Any) -> Any:
        """Promise that all replicas have the same value."""

    @abc.abstractmethod
    def replica_mean(self, tensor: tf.Tensor) -> tf.Tensor: ...

    @abc.abstractmethod
    def replica_count(self) -> tf.Tensor:
        """Return how many replicas the device has, as a float32 scalar."""


class Replicated(Target):
    """A target that has Graphcore's ops, whether the SDK's or the fallback's."""

    def outlined(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return api().outlined_function(function, unique_sharding=True)

    def rounding_to_nearest(self) -> ContextManager[None]:
        return api().scopes.stochastic_rounding(False)

    def assume_equal(self, tensor: Any) -> Any:
        return api().cross_replica_ops.assume_equal_across_replicas(tensor)

    def replica_mean(self, tensor: tf.Tensor) -> tf.Tensor:
        with _compat.colocated(tensor):
            return api().cross_replica_ops.cross_replica_mean(tensor)

    def replica_count(self) -> tf.Tensor:
        return api().cross_replica_ops.cross_replica_sum(tf.constant(1.0))


def traces_float16() -> bool:
    """Whether there is a float16 value in the functions that are being traced.

    On the SDK a stage is a function of its own, whose outputs include what its backward pass needs.
    """
    graphs = [graph for graph in _compat.enclosing_graphs() if graph.building_function]
    return any(x.dtype == tf.float16 for graph in graphs for op in graph.get_operations() for x in op.outputs)


def under_an_ipu_strategy() -> bool:
    """Keras creates an optimizer's state in the strategy's scope, before the program that will update it."""
    return hasattr(tf.distribute.get_strategy(), "_device_ordinal")
