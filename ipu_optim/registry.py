"""Names to factories."""

from __future__ import annotations

import functools
import importlib.metadata
import inspect
import re
import textwrap
from typing import Any, Callable, Mapping, Sequence

import tensorflow as tf
from typing_extensions import get_type_hints

from ipu_optim import schema
from ipu_optim.errors import ConfigError
from ipu_optim.factory import OptimizerFunction
from ipu_optim.spec.options import Options
from ipu_optim.step.algorithm import DECAY_OPTIONS, Algorithm

Builder = Callable[..., tf.compat.v1.train.Optimizer]
Factory = Callable[..., OptimizerFunction]

_ENTRY_POINTS = "ipu_optim.optimizers"
_RESERVED = ("optimizer", "dialect", "key", "base")
_factories: dict[str, Factory] = {}


def register(name: str) -> Callable[[Builder], Factory]:
    """Turn a function that builds an optimizer into a factory with every common option.

    The function takes the learning rate, a float32 tensor, and then its own options, which are checked
    against their annotations. It returns a `tf.compat.v1.train.Optimizer` or an `UpdateRule`. If it has a
    `weight_decay` parameter, it is given that common option and decays the weights itself.

        @ipu_optim.register("ftrl")
        def ftrl(learning_rate, l1: float = 0.0):
            return tf.compat.v1.train.FtrlOptimizer(learning_rate, l1_regularization_strength=l1)
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
        raise TypeError(f'register takes a name of letters, digits and "_.-", as in @register("ftrl"); got {name!r}.')

    def decorate(builder: Builder) -> Factory:
        taken = _factories.get(name.lower())
        if taken and _origin(taken) != _origin(builder):  # The same definition may run again, as in a notebook.
            raise ValueError(f"{name!r} is already registered, by {taken.__module__}. Choose another name.")
        factory = _factories[name.lower()] = _make_factory(name.lower(), builder)
        return factory

    return decorate


def get(name: str) -> Factory:
    """Return the factory of this name, in any letter case."""
    key = str(name).lower()
    if key not in _factories and key in _plugins():
        _load(key, _plugins()[key])
    if key not in _factories:
        schema.refuse("optimizer", name, schema.choose(name, available()))
    return _factories[key]


def available() -> list[str]:
    """Return the names of all factories, including those of other packages."""
    return sorted({*_factories, *_plugins()})


def own_options(name: str) -> tuple[schema.Option, ...]:
    """Return the options that a factory has besides the common ones."""
    return get(name)._options  # type: ignore[attr-defined]


def _origin(function: Callable[..., Any]) -> tuple[str, str]:
    return function.__module__, getattr(function, "__qualname__", "")


def _make_factory(name: str, builder: Builder) -> Factory:
    own, decay_options = _inspect(name, builder)
    common = schema.options_of(Options)
    ordered = (common[0], *own, *common[1:])

    def factory(learning_rate: Any = None, **given: Any) -> OptimizerFunction:
        values = schema.parse(ordered, {"learning_rate": learning_rate, **given}, name)
        algorithm = Algorithm(name, builder, own, {o.name: values.pop(o.name) for o in own}, decay_options)
        return OptimizerFunction(algorithm, Options.resolve(values))

    functools.update_wrapper(factory, builder, ("__module__", "__name__", "__qualname__"), ())
    factory.__doc__ = _docstring(builder, ordered)
    vars(factory).update(__signature__=_signature(ordered), _options=own)
    return factory


def _inspect(name: str, builder: Builder) -> tuple[tuple[schema.Option, ...], tuple[str, ...]]:
    """Return a builder's own options, and the common ones that it takes over."""
    parameters = list(inspect.signature(builder).parameters.values())
    if not parameters or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
        raise TypeError(f"The builder of {name!r} must take the learning rate, then each option by its name.")
    hints = get_type_hints(builder, include_extras=True) if inspect.isfunction(builder) else {}
    docs = dict(re.findall(r"^ {4}(\w+): (.*(?:\n {5,}.*)*)", inspect.getdoc(builder) or "", re.MULTILINE))
    taken = {*_RESERVED, *(o.name for o in schema.options_of(Options))}
    own = []
    for p in parameters[1:]:
        if p.name == "weight_decay" and p.default not in (p.empty, 0):
            raise TypeError(f"weight_decay is a common option, 0 unless set. Remove its default in {name!r}.")
        if p.name in DECAY_OPTIONS:
            continue
        if p.name in taken:
            raise TypeError(f"{p.name} is an option of every factory. Rename it in the builder of {name!r}.")
        inferred = type(p.default) if isinstance(p.default, (bool, float, str)) else Any
        own.append(
            schema.Option(p.name, hints.get(p.name, inferred), p.default, " ".join(docs.get(p.name, "").split()))
        )
    return tuple(own), tuple(p.name for p in parameters if p.name in DECAY_OPTIONS)


def _signature(options: Sequence[schema.Option]) -> inspect.Signature:
    kinds = [inspect.Parameter.POSITIONAL_OR_KEYWORD] + [inspect.Parameter.KEYWORD_ONLY] * len(options)
    parameters = [inspect.Parameter(o.name, kind, default=o.default) for o, kind in zip(options, kinds)]
    return inspect.Signature(parameters, return_annotation=OptimizerFunction)


def _docstring(builder: Builder, options: Sequence[schema.Option]) -> str:
    summary = (inspect.getdoc(builder) or "").split("\nArgs:")[0].strip()
    lines = [
        textwrap.fill(f"{o.name}: {o.doc}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8) for o in options
    ]
    return "\n".join([summary, "", "Args:", *lines]).strip()


def _plugins() -> Mapping[str, importlib.metadata.EntryPoint]:
    points: Any = importlib.metadata.entry_points()
    group = points.select(group=_ENTRY_POINTS) if hasattr(points, "select") else points.get(_ENTRY_POINTS, ())
    return {point.name.lower(): point for point in group}


def _load(name: str, point: importlib.metadata.EntryPoint) -> None:
    """Load an entry point, which names a builder or a module that registers one."""
    try:
        target = point.load()
    except Exception as error:
        problem = f"its entry point, {point.value}, does not load ({error!r}). Reinstall its package."
        raise ConfigError(f"optimizer: {name!r} cannot be used: {problem}", key="optimizer") from error
    if name not in _factories:
        if not callable(target):
            schema.refuse("optimizer", name, f"its entry point, {point.value}, registers no such name.")
        _factories[name] = target if hasattr(target, "_options") else _make_factory(name, target)
