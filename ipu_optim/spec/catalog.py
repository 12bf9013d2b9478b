"""The algorithms that are known by name. A user's, registered or from an entry point, wins over a built-in one."""

from __future__ import annotations

import functools
import importlib.metadata
import sys
from typing import Any, Callable, Mapping

from ipu_optim import schema
from ipu_optim.errors import ConfigError
from ipu_optim.spec.algorithm import Algorithm, Builder

_ENTRY_POINTS = "ipu_optim.optimizers"
_algorithms: dict[str, Algorithm] = {}


def add(name: str, builder: Builder) -> Algorithm:
    key = name.lower()
    algorithm = Algorithm.of(key, builder)
    # The same definition may run again, as in a notebook.
    if not _is_users(key) or _origin(_algorithms[key].builder) == _origin(builder):
        _algorithms[key] = algorithm
    elif not is_built_in(builder):
        owner = _algorithms[key].builder.__module__
        raise ValueError(f"{name!r} is already registered, by {owner}. Choose another name.")
    return algorithm


def is_built_in(builder: Builder) -> bool:
    return str(builder.__module__).startswith("ipu_optim.optimizers.")


def find(name: str) -> Algorithm:
    key = str(name).lower()
    if not _is_users(key) and key in _plugins():
        _load(key, _plugins()[key])
    if key not in _algorithms:
        schema.refuse("optimizer", name, schema.choose(name, names()))
    return _algorithms[key]


def names() -> list[str]:
    return sorted({*_algorithms, *_plugins()})


def loaded() -> list[Algorithm]:
    """Return the algorithms that are imported already."""
    return [_algorithms[name] for name in sorted(_algorithms)]


def _is_users(key: str) -> bool:
    return key in _algorithms and not is_built_in(_algorithms[key].builder)


def _origin(function: Callable[..., Any]) -> tuple[str, str]:
    return function.__module__, getattr(function, "__qualname__", "")


def _plugins() -> Mapping[str, importlib.metadata.EntryPoint]:
    return _plugins_on(tuple(sys.path))


@functools.lru_cache(maxsize=1)
def _plugins_on(path: tuple[str, ...]) -> Mapping[str, importlib.metadata.EntryPoint]:
    """This reads the metadata of every installed package, so it is repeated only when `sys.path` has changed."""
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
    if not _is_users(name):
        if not callable(target):
            schema.refuse("optimizer", name, f"its entry point, {point.value}, registers no such name.")
        _algorithms[name] = getattr(target, "_algorithm", None) or Algorithm.of(name, target)  # It may be a factory.
