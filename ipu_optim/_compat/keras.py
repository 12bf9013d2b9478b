"""The insides of Keras. Importing this module imports Keras, so `_compat` does not do it for you."""

from __future__ import annotations

import inspect
import re
from typing import Any

import tensorflow as tf

from ipu_optim._compat.stack import callers

keras = tf.keras
IS_KERAS_3 = hasattr(keras, "ops")


def self_scaling_base() -> Any:
    """Return a base class that is Keras's plain optimizer in all but its type, which is `LossScaleOptimizer`.

    Under `mixed_float16`, `compile` wraps every other type in a second loss scale. That wrapper also sums
    over replicas, and unscales each micro-batch in a way that a pipeline across IPUs cannot compile.
    """
    plain, scaling = keras.optimizers.Optimizer, keras.mixed_precision.LossScaleOptimizer
    if not IS_KERAS_3 and hasattr(keras.optimizers, "legacy"):  # tf-keras has two families.
        plain, scaling = keras.optimizers.legacy.Optimizer, type(scaling(keras.optimizers.legacy.SGD()))
    overridden = {name for cls in scaling.__mro__ if cls not in plain.__mro__ for name in vars(cls)}
    members = {name: inspect.getattr_static(plain, name) for name in overridden.intersection(dir(plain))}
    for name in ("__dict__", "__weakref__", "__module__", "__doc__", "__abstractmethods__", "_abc_impl"):
        members.pop(name, None)
    members.pop("_serialize_to_tensors", None)  # A checkpoint calls it on any class that so much as names it.
    # Graphcore's Keras looks inside a LossScaleOptimizer, to check the optimizer that it wraps.
    return type(scaling)("SelfScalingOptimizer", (scaling,), {**members, "_optimizer": None})


def renamed(variable: tf.Variable, name: str) -> tf.Variable:
    """Return a second object for the same storage, under another name."""
    alias = object.__new__(type(variable))
    vars(alias).update({key: value for key, value in vars(variable).items() if not key.startswith("_self_")})
    alias._handle_name = f"{name}:0"
    return alias


def read(variable: tf.Variable) -> Any:
    return variable.numpy() if IS_KERAS_3 else keras.backend.get_value(variable)


def initialize_with_model(variable: tf.Variable) -> None:
    """In graph mode, have Keras 2 initialize a variable in its own session."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        with tf.init_scope():
            inspect.getmodule(keras.backend.get_value).track_variable(variable)  # type: ignore[union-attr]


def model_being_loaded() -> Any:
    """Return the model that Keras 2 is loading from a SavedModel, if that is the caller.

    It revives the optimizer's variables, and then drops them for a fresh optimizer without handing them over.
    """
    return (_locals_of("saved_model.load", "load") or {}).get("model")


def saving_without_state() -> bool:
    """Whether the caller is tf-keras writing a `.keras` file, which passes over optimizers of the older family."""
    return _locals_of("saving.saving_lib", "save_model") is not None


def _locals_of(module: str, function: str) -> dict[str, Any] | None:
    frames = callers(f".*{re.escape(module)}")
    return next((frame.f_locals for frame in frames if frame.f_code.co_name == function), None)


def revived_variables(optimizer: Any, child: str) -> dict[str, tf.Variable]:
    """Return the variables of one child of an optimizer that a SavedModel revived."""
    holder = getattr(optimizer, "_hyper", {}).get(child)
    return {name: v for name, v in vars(holder).items() if isinstance(v, tf.Variable)} if holder else {}
