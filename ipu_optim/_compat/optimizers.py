"""The insides of TensorFlow's optimizers."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf
from tensorflow.python.distribute import distribute_utils
from tensorflow.python.ops import variable_scope

from ipu_optim._compat.variables import Trackable

WeightUpdate = Callable[[Any, Any], Any]


class LazyTrackable(Trackable):
    """An object that may create its variables at the moment when a checkpoint asks for them."""

    def _complete_state(self) -> None:
        """Create whatever is due."""

    @property
    def _checkpoint_dependencies(self) -> Any:
        self._complete_state()
        return super()._checkpoint_dependencies

    def _awaits_restore(self) -> bool:
        self._maybe_initialize_trackable()
        return any(self._deferred_dependencies.values())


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


def forget_variable_names() -> None:
    """Give the function that is being traced its own `get_variable` store, in which no name is taken yet."""
    tf.compat.v1.get_default_graph().clear_collection(variable_scope._VARSTORE_KEY)


def unannotated(method: Callable[..., Any]) -> Callable[..., Any]:
    """Drop a method's run-time annotations, on which the `inspect.getargspec` in Graphcore's pipeline raises."""
    method.__annotations__ = {}
    return method
