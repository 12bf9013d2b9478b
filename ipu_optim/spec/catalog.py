"""The algorithms that are known by name: those that were registered, and those of other packages."""

from __future__ import annotations

import importlib.metadata
from typing import Any, Callable, Mapping

from ipu_optim import schema
from ipu_optim.errors import ConfigError
from ipu_optim.spec.algorithm import Algorithm, Builder

_ENTRY_POINTS = "ipu_optim.optimizers"
_algorithms: dict[str, Algorithm] = {}


def add(name: str, builder: Builder) -> Algorithm:
    taken = _algorithms.get(name.lower())
    if taken and _origin(taken.builder) != _origin(builder):  # The same definition may run again, as in a notebook.
        raise ValueError(f"{name!r} is already registered, by {taken.builder.__module__}. Choose another name.")
    algorithm = _algorithms[name.lower()] = Algorithm.of(name.lower(), builder)
    return algorithm


def find(name: str) -> Algorithm:
    key = str(name).lower()
    if key not in _algorithms and key in _plugins():
        _load(key, _plugins()[key])
    if key not in _algorithms:
        schema.refuse("optimizer", name, schema.choose(name, names()))
    return _algorithms[key]


def names() -> list[str]:
    return sorted({*_algorithms, *_plugins()})


def loaded() -> list[Algorithm]:
    """Return the algorithms that can be had without importing anything."""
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
