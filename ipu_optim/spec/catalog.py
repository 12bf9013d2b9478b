"""The algorithms that are known by name: those that were registered, and those of other packages."""

from __future__ import annotations

import importlib.metadata
from typing import Any, Callable, Mapping

from ipu_optim import schema
from ipu_optim.errors import ConfigError
from ipu_optim.spec.algorithm import Algorithm, Builder

_ENTRY_POINTS = "ipu_optim.optimizers"
_RESERVED = ("adagrad", "adam", "adaml", "adamw", "lamb", "lars", "nadam", "rmsprop", "sgd", "sgdm")
"""The first release's names. Any other was free for users to take, so a later built-in gives way to theirs."""
_algorithms: dict[str, Algorithm] = {}
_giving_way: dict[str, Algorithm] = {}


def add(name: str, builder: Builder) -> Algorithm:
    table = _giving_way if is_built_in(builder) and name not in _RESERVED else _algorithms
    taken = table.get(name.lower())
    if taken and _origin(taken.builder) != _origin(builder):  # The same definition may run again, as in a notebook.
        raise ValueError(f"{name!r} is already registered, by {taken.builder.__module__}. Choose another name.")
    algorithm = table[name.lower()] = Algorithm.of(name.lower(), builder)
    return algorithm


def is_built_in(builder: Builder) -> bool:
    return str(builder.__module__).startswith("ipu_optim.optimizers.")


def find(name: str) -> Algorithm:
    key = str(name).lower()
    if key not in _algorithms and key in _plugins():
        _load(key, _plugins()[key])
    found = _algorithms.get(key) or _giving_way.get(key)
    if found is None:
        schema.refuse("optimizer", name, schema.choose(name, names()))
    return found


def names() -> list[str]:
    return sorted({*_algorithms, *_giving_way, *_plugins()})


def loaded() -> list[Algorithm]:
    """Return the algorithms that are imported already, but for those that the first release did not have."""
    return [_algorithms[name] for name in sorted(_algorithms)]


def _origin(function: Callable[..., Any]) -> tuple[str, str]:
    return function.__module__, getattr(function, "__qualname__", "")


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
    if name not in _algorithms:
        if not callable(target):
            schema.refuse("optimizer", name, f"its entry point, {point.value}, registers no such name.")
        _algorithms[name] = getattr(target, "_algorithm", None) or Algorithm.of(name, target)  # It may be a factory.
