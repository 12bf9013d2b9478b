"""Graphcore's estimators. They load when one is first named, since TensorFlow's bring Keras with them."""

from __future__ import annotations

import importlib
from typing import Any, Callable, Collection

from ipu_optim.cpu import _alias


def on_demand(public: str, source: str, names: Collection[str]) -> Callable[[str], Any]:
    """Return the `__getattr__` of the module `public`, which takes these names from a module of this package."""

    def find(name: str) -> Any:
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{source}"), name)
        return _alias.missing_attribute(importlib.import_module(public), name)

    return find
