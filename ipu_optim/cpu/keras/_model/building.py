"""The moments at which a model's layer calls become known, and `PipelineStage` scopes turn into assignments."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Callable, Iterator

import tensorflow as tf

from ipu_optim._compat.keras import IS_KERAS_3, keras
from ipu_optim.cpu._compat import keras_graphs, keras_loops
from ipu_optim.cpu.keras._model import assignments, marks, tracing
from ipu_optim.cpu.keras._model.extension import extension_of, is_subclassed
from ipu_optim.cpu.keras._model.layout import Layout
from ipu_optim.errors import IpuWarning


def take_stages_from_scopes(model: Any) -> None:
    found = assignments.from_scopes(model)
    if found:
        Layout(model, found)
        extension_of(model).assign(found)


@contextlib.contextmanager
def _watching_for_stages(model: Any) -> Iterator[None]:
    """A subclassed model is first called as stock Keras calls it. Only one with stages must also work symbolically."""
    extension, scopes = extension_of(model), marks.current.scopes
    yield
    has_scopes = marks.current.scopes > scopes or marks.stage_of(*keras_graphs.all_layers(model)) is not None
    if has_scopes and is_subclassed(model) and not extension.has_chosen_stages:
        take_stages_from_scopes(model)


def build_for(model: Any, batch_spec: Any, training: bool) -> None:
    """Create a model's weights for the data that it is about to get."""
    extension = extension_of(model)

    def call(batch: Any) -> None:
        x = keras_loops.unpacked(batch)[0]
        keras_loops.forward(model, x, training)
        if extension.graph is None:
            extension.input_specs = tf.nest.map_structure(lambda each: tf.TensorSpec(each.shape, each.dtype), x)

    if not (extension.was_called if is_subclassed(model) else model.built):
        with _watching_for_stages(model):
            tracing.traced(call, batch_spec)
        extension.was_called = True
    ignored = isinstance(model, keras.Sequential) and marks.stage_of(*model.layers) is not None
    if ignored and not assignments.in_force(model):
        message = "A Sequential model ignores PipelineStage. Give it stages with set_pipeline_stage_assignment."
        warnings.warn(message, IpuWarning, stacklevel=2)


def build(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `build` of a subclassed model, which also takes `keras.Input` objects to learn the dtypes."""
    extension, given = extension_of(model), [*args, *kwargs.values()]
    is_asked = extension and is_subclassed(model) and len(given) == 1 and not keras_graphs.is_in_call()
    specs = tracing.specs_from(given[0]) if is_asked else None
    if specs is None:
        return stock(model, *args, **kwargs)
    if extension.graph is None or specs != extension.input_specs:
        extension.saved_stages = extension.saved_stages or assignments.to_config(model, extension.assignments)
        extension.input_specs, extension.graph, extension.assignments = specs, None, []
    if IS_KERAS_3 and type(model).build is not keras.Model.build:  # It may not have made its layers yet.
        return stock(model, *args, **kwargs)
    has_inputs = any(map(keras_graphs.is_symbolic, tf.nest.flatten(given)))
    with model.distribute_strategy.scope(), _watching_for_stages(model):
        if not (has_inputs or IS_KERAS_3):
            return stock(model, *args, **kwargs)
        try:
            with keras_graphs.in_call_of(model, None):
                tracing.traced(lambda x: model.call(x, **tracing.required_keywords(model)), specs)
        except Exception:
            if has_inputs:
                raise
            return stock(model, *args, **kwargs)  # Keras 3 leaves the layers to the first call, which knows the dtypes.
        model.built = True
    return None
