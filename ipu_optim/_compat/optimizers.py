"""The insides of TensorFlow's optimizers."""

from __future__ import annotations

from typing import Any, Callable, ContextManager, Sequence

import tensorflow as tf
from tensorflow.python.distribute import distribute_utils
from tensorflow.python.ops import variable_scope
from tensorflow.python.training import slot_creator

WeightUpdate = Callable[[Any, Any], Any]


class DenseOptimizer(tf.compat.v1.train.Optimizer):
    """A version 1 optimizer that takes dense gradients. Subclasses need none of TensorFlow's private hooks."""

    def _create_state(self, weights: Sequence[tf.Variable]) -> None:
        raise NotImplementedError

    def _begin_update(self) -> None:
        raise NotImplementedError

    def _update_weight(self, gradient: tf.Tensor, weight: tf.Variable) -> tf.Operation:
        raise NotImplementedError

    def _end_update(self) -> list[tf.Operation]:
        """Return the ops that follow the updates of all weights."""
        raise NotImplementedError

    def _make_scalar(self, name: str, initial: float, beside: tf.Variable) -> tf.Variable:
        return self._create_non_slot_variable(initial, name, colocate_with=beside)

    def _make_slot(self, weight: tf.Variable, name: str, initial: float, shape: Sequence[int], dtype: Any) -> None:
        first, shape = _filled_with(initial), tf.TensorShape(shape)
        self._get_or_make_slot_with_initializer(weight, first, shape, dtype, name, self.get_name())

    def _create_slots(self, var_list: Sequence[tf.Variable]) -> None:
        self._create_state(var_list)

    def _prepare(self) -> None:
        self._begin_update()

    def _resource_apply_dense(self, grad: tf.Tensor, handle: tf.Variable) -> tf.Operation:
        return self._update_weight(grad, handle)

    def _resource_apply_sparse_duplicate_indices(self, grad: Any, handle: Any, indices: Any) -> tf.Operation:
        return self._resource_apply_dense(tf.math.unsorted_segment_sum(grad, indices, handle.shape[0]), handle)

    def _finish(self, update_ops: Sequence[tf.Operation], name_scope: str) -> tf.Operation:
        with tf.control_dependencies(update_ops):
            last = self._end_update()
        return tf.group(*update_ops, *last, name=name_scope)


def all_copies(variable: Any) -> Any:
    """Return the mirrored variable that this is a copy of, or else the variable itself."""
    return distribute_utils.value_container(variable)


def is_optimizer_v2(optimizer: object) -> bool:
    """Whether this is a `tensorflow.python.keras` optimizer, which `tf.keras` optimizers are not."""
    return any(
        (cls.__module__, cls.__name__) == ("tensorflow.python.keras.optimizer_v2.optimizer_v2", "OptimizerV2")
        for cls in type(optimizer).__mro__
    )


def wrap_weight_update(optimizer: Any, wrap: Callable[[WeightUpdate], WeightUpdate]) -> None:
    """Replace the method with which a version 1 optimizer applies one gradient to one weight."""
    optimizer._resource_apply_dense = wrap(optimizer._resource_apply_dense)


def share_state(source: Any, target: Any) -> None:
    """Make two version 1 optimizers of one class use the same slots and counters."""
    target._slots, target._non_slot_dict = source._slots, source._non_slot_dict


def replace_scalars(optimizer: Any, substitute: Callable[[str, Any], tf.Variable]) -> None:
    """Make a version 1 optimizer take the state that is not per weight from `substitute(name, initial)`."""
    create, optimizer._non_slot_dict = optimizer._create_non_slot_variable, {}

    def creator(_: Any, **kwargs: Any) -> tf.Variable:
        return substitute(kwargs["name"], kwargs["initial_value"])

    def create_substitute(*args: Any, **kwargs: Any) -> tf.Variable:
        with tf.variable_creator_scope(creator):
            return create(*args, **kwargs)

    optimizer._create_non_slot_variable = create_substitute


def non_slot_variables(optimizer: Any) -> dict[str, tf.Variable]:
    """Return the state of a version 1 optimizer that is not per weight, by name."""
    return {name: variable for (name, _), variable in optimizer._non_slot_dict.items()}


def create_slot(weight: tf.Variable, name: str, initial: float, shape: Sequence[int], dtype: tf.DType) -> tf.Variable:
    """Create a variable beside a weight, with the name that an optimizer of this `name` would give it for a `Saver`."""
    with tf.init_scope():
        first = _filled_with(initial)
        return slot_creator.create_slot_with_initializer(weight, first, tf.TensorShape(shape), dtype, name)


def _filled_with(value: float) -> Callable[..., tf.Tensor]:
    def filled(shape: Any, dtype: Any, **_: Any) -> tf.Tensor:
        return tf.fill(shape, tf.constant(value, dtype))

    return filled


def fresh_variable_names() -> ContextManager[Any]:
    """Give the function that is being traced a `get_variable` store in which no name is taken, and none is reused.

    Under a strategy, weights of one name would otherwise get the same state.
    """
    tf.compat.v1.get_default_graph().clear_collection(variable_scope._VARSTORE_KEY)
    unshared = tf.compat.v1.VariableScope(False, tf.compat.v1.get_variable_scope().name, use_resource=True)
    return tf.compat.v1.variable_scope(unshared, auxiliary_name_scope=False)


def unannotated(method: Callable[..., Any]) -> Callable[..., Any]:
    """Drop a method's run-time annotations, on which the `inspect.getargspec` in Graphcore's pipeline raises."""
    method.__annotations__ = {}
    return method
