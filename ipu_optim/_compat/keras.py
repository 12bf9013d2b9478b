"""The insides of Keras. Importing this module imports Keras, so `_compat` does not do it for you."""

from __future__ import annotations

import functools
import importlib
import inspect
from typing import Any, Callable, Mapping, Sequence

import tensorflow as tf

from ipu_optim._compat.intercepting import intercept
from ipu_optim._compat.stack import Callers

keras = tf.keras
IS_KERAS_3 = hasattr(keras, "ops")
HAS_OWN_FORMAT = hasattr(keras.layers.Layer, "save_own_variables")
"""Whether it has `.keras` and `.weights.h5` files, as Keras 3 and tf-keras do."""


def inside(path: str) -> Any:
    """Import one of the modules that this Keras is made of."""
    return importlib.import_module(f"{keras.Model.__module__.rsplit('.', 2)[0]}.{path}")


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


def version_2_base() -> Any:
    """Return that class for Keras 2, with its private hooks turned into calls of the subclass's own methods."""

    class Hooks(self_scaling_base()):  # type: ignore[misc]
        def _transform_loss(self, loss: Any) -> Any:
            return self.scale_loss(loss)

        def _create_all_weights(self, var_list: Any) -> None:
            self._build_for(var_list)

        def _decayed_lr(self, var_dtype: tf.DType) -> tf.Tensor:
            return tf.cast(self._current_rate(), var_dtype)

        def _prepare(self, var_list: Any) -> Any:
            return self._update_one_weight_at_a_time()

    return Hooks


def read(variable: tf.Variable) -> Any:
    return variable.numpy() if IS_KERAS_3 else keras.backend.get_value(variable)


def initialize_with_model(variable: tf.Variable) -> None:
    """In graph mode, have Keras 2 initialize a variable in its own session."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        with tf.init_scope():
            inspect.getmodule(keras.backend.get_value).track_variable(variable)  # type: ignore[union-attr]


def intercept_models(method: str, handler: Callable[..., Any]) -> None:
    """Send a method's calls on every kind of model to `handler(signature, proceed, model, *args, **kwargs)`."""
    in_graph_mode = [cls for cls in keras.Model.__subclasses__() if cls.__module__.endswith("training_v1")]
    # Keras 3 compiles no loaded model whose `compile` is not that of the class which defines it.
    base = next(cls for cls in keras.Model.__mro__ if method in vars(cls)) if method == "compile" else keras.Model
    for cls in [base, *(cls for cls in in_graph_mode if method in vars(cls))]:
        intercept(cls, method, functools.partial(handler, inspect.signature(getattr(cls, method))))


def fit_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Name the arguments of a call of `fit`. In Graphcore's Keras that has the signature `(*args, **kwargs)`."""
    names = (
        "x y batch_size epochs verbose callbacks validation_split validation_data shuffle class_weight sample_weight "
        "initial_epoch steps_per_epoch validation_steps validation_batch_size validation_freq max_queue_size workers "
        "use_multiprocessing"
    )
    return dict(**dict(zip(names.split(), args)), **kwargs)


def session() -> Any:
    """Return the session in which Keras 2 runs in graph mode, and None in eager mode."""
    eager = tf.compat.v1.executing_eagerly_outside_functions()
    return None if eager else inspect.getmodule(keras.backend.get_value).get_session()  # type: ignore[union-attr]


def saves_weights_alone(arguments: Mapping[str, Any]) -> bool:
    """Whether Keras 2's `save_weights` writes its older HDF5, given these arguments."""
    if HAS_OWN_FORMAT and str(arguments["filepath"]).endswith(".weights.h5"):
        return False
    named = str(arguments.get("save_format") or "").lower().strip()
    return (
        named in ("h5", "hdf5", "keras") if named else str(arguments["filepath"]).endswith((".h5", ".hdf5", ".keras"))
    )


def revived_members(optimizer: Any, child: str) -> dict[str, Any]:
    """Return the members of one child of an optimizer that a SavedModel revived.

    Keras 2 revives an optimizer's variables, and then compiles the model with a fresh one without handing them over.
    """
    holder = getattr(optimizer, "_hyper", {}).get(child)
    return dict(vars(holder)) if holder else {}


def weights_that_may_train(model: Any) -> list[Any]:
    """Return the weights of a model that train unless they are frozen, in an order which freezing does not change."""
    attribute = "_trainable_variables" if IS_KERAS_3 else "_trainable_weights"
    return [weight for layer in model._flatten_layers() for weight in getattr(layer, attribute, ())]


def batch_being_trained() -> tf.Tensor | None:
    """Return the first tensor of the data that a model's `train_step` was given, if that is among the callers."""
    model, data, *_ = *Callers().arguments_of("(tf__)?train_step"), None, None
    while isinstance(data, (tuple, list, dict)) and data:
        data = next(iter(data.values() if isinstance(data, dict) else data))
    return data if isinstance(model, keras.Model) and isinstance(data, tf.Tensor) and data.shape.rank else None


def steps_per_execution(model: Any) -> int:
    count = model.steps_per_execution if IS_KERAS_3 else model._steps_per_execution
    return 1 if count is None else int(count)


def set_steps_per_execution(model: Any, count: int) -> None:
    if IS_KERAS_3:
        model.steps_per_execution = count
    else:
        model._steps_per_execution.assign(count)


def accumulation_steps(model: Any) -> int:
    """Return the micro-batches per update of a model that was made in the scope of an `IPUStrategy`."""
    names = "_pipelining_gradient_accumulation_steps_per_replica", "_gradient_accumulation_steps_per_replica"
    return int(next(filter(None, (getattr(model, name, None) for name in names)), 1))
