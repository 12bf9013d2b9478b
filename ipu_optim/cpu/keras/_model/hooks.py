"""Joins the extension to stock Keras, once, when the first `IPUStrategy` is made.

Graphcore's Keras changes the class of a model. Here the classes stay, and their methods ask whether the model
was made in the strategy's scope. For any other model they do what they did.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from typing import Any, Callable

from ipu_optim._compat.intercepting import intercept
from ipu_optim._compat.keras import IS_KERAS_3, keras
from ipu_optim.cpu import _compat
from ipu_optim.cpu._compat import keras_graphs
from ipu_optim.cpu.keras._model import building, marks, running, saving
from ipu_optim.cpu.keras._model.extension import attach, extension_of, is_subclassed
from ipu_optim.cpu.keras._model.methods import Methods
from ipu_optim.cpu.keras._model.settings import Settings
from ipu_optim.errors import IpuWarning


class _Member:
    """A method or property that only extended models have."""

    def __init__(self, name: str, member: Any) -> None:
        self._name, self._member = name, member

    def __get__(self, model: Any, owner: Any = None) -> Any:
        if model is not None and extension_of(model) is None:
            raise AttributeError(
                f"A model only has {self._name} if it was made or loaded in the scope of an IPUStrategy, "
                "with eager execution on. Make it inside `with strategy.scope():`."
            )
        return self._member.__get__(model, owner)


@functools.lru_cache(maxsize=None)
def install() -> None:
    model = keras.Model
    members = {name: member for name, member in vars(Methods).items() if not name.startswith("__")}
    for field in dataclasses.fields(Settings):
        members[f"_{field.name}"] = property(functools.partial(_setting, field.name))
    for name, member in members.items():
        setattr(model, name, _Member(name, member))
    for cls in (keras.layers.Layer, keras_graphs.Node):
        intercept(cls, "__init__", _marking)
    intercept(model, "__init__", _init_model)
    intercept(keras_graphs.Functional, "__init__", _init_functional)
    intercept(model, "build", building.build)
    intercept(model, "reset_metrics", _reset_metrics)
    intercept(model, "train_on_batch", _train_on_batch)
    for name in ("fit", "evaluate", "predict"):
        intercept(model, name, functools.partial(running.run, name), replaces=True)
    intercept(model, "save", saving.save)
    for cls in (model, keras_graphs.Functional, keras.Sequential):
        for name in {"get_config", "from_config"}.intersection(vars(cls)):
            intercept(cls, name, getattr(saving, name))
    if IS_KERAS_3:
        intercept(keras.Sequential, "build", _build_sequential)
        intercept(model, "get_build_config", saving.get_build_config)
        intercept(model, "build_from_config", saving.build_from_config)
    else:
        intercept(keras_graphs.saved_model_loader(), "load", saving.load_saved_model)


def _setting(name: str, model: Any) -> Any:
    return getattr(extension_of(model).settings, name)


def _marking(stock: Callable[..., Any], made: Any, *args: Any, **kwargs: Any) -> None:
    stock(made, *args, **kwargs)
    marks.mark(made)


def _init_model(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> None:
    """A subclass's own `from_config` may pass our keys on, or leave them in its config."""
    saved = {key: kwargs.pop(key) for key in saving.KEYS.intersection(kwargs)}
    if marks.extends_models():
        attach(model)
        cls, config, *_ = *_compat.Callers().arguments_of("from_config"), None, None
        saving.restore(model, saved or (config if is_subclassed(model) and cls is type(model) else None))
    stock(model, *args, **kwargs)


def _init_functional(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> None:
    stock(model, *args, **kwargs)
    if extension_of(model):
        building.take_stages_from_scopes(model)


def _build_sequential(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> None:
    with marks.making_inner_model():
        stock(model, *args, **kwargs)


def _reset_metrics(stock: Callable[..., Any], model: Any) -> None:
    stock(model)
    if extension_of(model):
        extension_of(model).metric_resets += 1


def _train_on_batch(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if extension_of(model) and extension_of(model).has_options:
        message = "train_on_batch uses no stages and accumulates nothing, as in Graphcore's Keras. Use fit."
        warnings.warn(message, IpuWarning, stacklevel=3)
    return stock(model, *args, **kwargs)
