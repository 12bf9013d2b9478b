"""A model's options and stages in its config, under the keys of Graphcore's Keras.

A model that has none is saved as stock Keras saves it. Keras 3 passes a subclassed model's whole config to its
constructor, so there they go in the build config, which a program without the fallback passes over.
"""

from __future__ import annotations

import json
import warnings
from typing import Any, Callable, Mapping

import tensorflow as tf

from ipu_optim._compat.keras import IS_KERAS_3
from ipu_optim.cpu._compat import keras_graphs
from ipu_optim.cpu.keras._model import assignments, building, settings
from ipu_optim.cpu.keras._model.extension import extension_of, is_subclassed, overrides
from ipu_optim.errors import IpuWarning

_STAGES, _INPUTS = "pipeline_stage_assignment", "pipeline_input_specs"
KEYS = frozenset({*settings.SAVED, _STAGES, _INPUTS, "pipeline_stage_assignment_valid"})


def _entries(model: Any) -> dict[str, Any]:
    extension = extension_of(model)
    if extension is None or not extension.has_options:
        return {}
    entries = extension.settings.to_config()
    entries[_STAGES] = extension.saved_stages or assignments.to_config(model, extension.assignments)
    if is_subclassed(model) and extension.input_specs is not None:
        written = tf.nest.map_structure(lambda s: json.dumps([s.shape.as_list(), s.dtype.name]), extension.input_specs)
        entries[_INPUTS] = written
    return entries


def restore(model: Any, config: Any) -> None:
    """Outside the scope of an `IPUStrategy`, a model loads as a stock one."""
    extension = extension_of(model)
    if extension is None or not isinstance(config, Mapping) or KEYS.isdisjoint(config):
        return
    extension.settings = settings.Settings.from_config(config)
    extension.assign([])
    extension.saved_stages = list(config.get(_STAGES, ()))
    if config.get(_INPUTS) and extension.input_specs is None:
        extension.input_specs = tf.nest.map_structure(lambda text: tf.TensorSpec(*json.loads(text)), config[_INPUTS])


def get_config(stock: Callable[..., Any], model: Any) -> Any:
    entries = _entries(model)
    try:
        config = stock(model)
    except NotImplementedError:  # Keras 2.6 has none for a subclass to add to. Graphcore's has.
        if IS_KERAS_3 or not (entries or (extension_of(model) and overrides(model, "get_config"))):
            raise
        config = {}
    return {**config, **entries}


def from_config(stock: Callable[..., Any], cls: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(config, Mapping) or KEYS.isdisjoint(config):
        return stock(cls, config, *args, **kwargs)
    others = {key: value for key, value in config.items() if key not in KEYS}
    model = stock(cls, others, *args, **kwargs) if "layers" in others else cls(**others)
    restore(model, config)
    return model


def get_build_config(stock: Callable[..., Any], model: Any) -> Any:
    entries = _entries(model) if is_subclassed(model) else {}
    return {**(stock(model) or {}), **entries} if entries else stock(model)


def build_from_config(stock: Callable[..., Any], model: Any, config: Any) -> None:
    restore(model, config)
    others = {key: value for key, value in (config or {}).items() if key not in KEYS}
    if others or not config:
        stock(model, others)


def load_saved_model(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    model = stock(*args, **kwargs)
    restore(model, keras_graphs.revived_config(model))
    return model


def save(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    extension = extension_of(model)
    if _entries(model) and extension.input_specs is not None and not extension.was_called:
        with model.distribute_strategy.scope():  # Keras 2 only saves a subclassed model that was called.
            building.build_for(model, (extension.input_specs,), training=False)
    if _entries(model) and not (IS_KERAS_3 and is_subclassed(model)) and _STAGES not in model.get_config():
        message = (
            f"{type(model).__name__}.get_config leaves out its parent's config, so the stages and the IPU options are "
            "not saved, and Graphcore's Keras would not load it. Add to what super().get_config() returns."
        )
        warnings.warn(message, IpuWarning, stacklevel=3)
    return stock(model, *args, **kwargs)
