"""Finding the graph of layer calls behind a subclassed model."""

from __future__ import annotations

import inspect
import numbers
import warnings
from typing import Any, Callable

import tensorflow as tf

from ipu_optim._compat.keras import keras
from ipu_optim.cpu import _compat
from ipu_optim.cpu._compat import keras_graphs
from ipu_optim.cpu.keras._model import marks
from ipu_optim.cpu.keras._model.extension import extension_of, is_subclassed


def traced(function: Callable[[Any], Any], specs: Any) -> None:
    """Trace a function of such tensors, for the variables that this creates. Nothing runs."""

    def call(*flat: tf.Tensor) -> None:
        with _compat.autograph_enabled():
            function(tf.nest.pack_sequence_as(specs, list(flat)))

    _compat.trace("ipu_keras_build", call, tf.nest.flatten(specs))


def specs_from(input_shape: Any) -> Any:
    """Turn shapes or `keras.Input`s in any structure into `TensorSpec`s. Return None for anything else."""
    if keras_graphs.is_symbolic(input_shape):
        return tf.TensorSpec(input_shape.shape, input_shape.dtype)
    if isinstance(input_shape, tf.TensorShape):
        return tf.TensorSpec(input_shape, keras.backend.floatx()) if input_shape.rank else None
    if isinstance(input_shape, dict):
        specs: Any = {key: specs_from(each) for key, each in input_shape.items()}
    elif not isinstance(input_shape, (list, tuple)):
        return None
    elif all(each is None or (isinstance(each, numbers.Integral) and int(each) >= 0) for each in input_shape):
        return specs_from(tf.TensorShape(input_shape))
    else:
        specs = [specs_from(each) for each in input_shape]
    return None if any(each is None for each in tf.nest.flatten(specs)) else specs


def graph_of(model: Any) -> Any:
    """Return the functional model that a functional or subclassed one amounts to."""
    if not is_subclassed(model):
        return model
    extension = extension_of(model)
    if extension.input_specs is None:
        raise RuntimeError(
            f"The layer calls of {model.name}, a subclassed model, are not known yet. Call build(input_shape) first."
        )
    if extension.graph is None:
        # Keras 3 may be building the model in a trace, whose tensors must not get into the graph.
        with tf.init_scope(), model.distribute_strategy.scope():
            extension.graph = _traced_symbolically(model, extension.input_specs)
    return extension.graph


def required_keywords(model: Any) -> dict[str, Any]:
    training = inspect.signature(model.call).parameters.get("training")
    return {"training": False} if training and training.default is training.empty else {}


def _traced_symbolically(model: Any, specs: Any) -> Any:
    inputs = tf.nest.map_structure(lambda s: keras.Input(batch_shape=tuple(s.shape), dtype=s.dtype.name), specs)
    try:
        with keras_graphs.in_call_of(model, None):
            outputs = model.call(inputs, **required_keywords(model))
        with marks.making_inner_model(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "When providing `inputs` as a dict")
            graph = keras.Model(inputs, outputs, name=model.name)
    except (TypeError, ValueError, NotImplementedError, tf.errors.InvalidArgumentError) as error:
        raise ValueError(
            f"{model.name} cannot be divided into stages, because its call fails on symbolic inputs such as {specs}. "
            "Move what is not a call of a layer into a layer. If the dtypes are wrong, give build keras.Input objects. "
            f"If it was loaded, name its class in custom_objects. The cause: {error}"
        ) from error
    return graph
