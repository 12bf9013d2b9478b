"""The insides of TensorFlow's optimizers."""

from __future__ import annotations

from typing import Any, Callable


def is_optimizer_v2(optimizer: object) -> bool:
    """Whether this is a `tensorflow.python.keras` optimizer, which `tf.keras` optimizers are not."""
    return any(
        (cls.__module__, cls.__name__) == ("tensorflow.python.keras.optimizer_v2.optimizer_v2", "OptimizerV2")
        for cls in type(optimizer).__mro__
    )


def share_state(source: Any, target: Any) -> None:
    """Make two version 1 optimizers of one class use the same slots and counters."""
    target._slots, target._non_slot_dict = source._slots, source._non_slot_dict


def unannotated(method: Callable[..., Any]) -> Callable[..., Any]:
    """Drop a method's run-time annotations, on which the `inspect.getargspec` in Graphcore's pipeline raises."""
    method.__annotations__ = {}
    return method
