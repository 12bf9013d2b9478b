"""Serves the fallback under Graphcore's module names, and explains the names that it lacks."""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any, Iterator

from ipu_optim.cpu._compat import batch_norm, qr

_PACKAGE = __name__.rpartition(".")[0]
_FROM_POPLAR = ("popdist", "libpvti")
_KERNELS = "tensorflow.compiler.plugin.poplar.ops.gen_popnn_ops"


def _spellings(module: ModuleType, path: str = "") -> Iterator[tuple[str, ModuleType]]:
    """Yield each public module, under every dotted path that leads to it."""
    yield path, module
    for name, value in (
        list(vars(module).items()) if module.__spec__ and module.__spec__.parent == module.__name__ else ()
    ):
        if isinstance(value, ModuleType) and value.__name__.startswith(_PACKAGE) and not name.startswith("_"):
            yield from _spellings(value, f"{path}.{name}")


def _lacks(path: str) -> str:
    return f"ipu_optim's CPU fallback has no ipu{path}. Check the spelling; otherwise that needs Graphcore's SDK."


def missing_attribute(module: ModuleType, name: str) -> Any:
    raise AttributeError(_lacks(f"{module.__name__[len(_PACKAGE) :]}.{name}"))


class _Finder:
    """Stands last among the import finders, so it only meets names that nothing else could find."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def find_spec(self, name: str, *_: Any) -> None:
        if name.startswith(f"{self._prefix}."):
            raise ModuleNotFoundError(_lacks(name[len(self._prefix) :]))


def explain_missing_names() -> None:
    for _, module in _spellings(sys.modules[_PACKAGE]):
        vars(module).setdefault("__getattr__", functools.partial(missing_attribute, module))
        vars(module).setdefault("__path__", [])  # `from module import name` only asks the finders of a package.
    sys.meta_path.append(_Finder(_PACKAGE))


def _put(name: str, module: ModuleType) -> None:
    """Make `module` importable under this name, with empty packages where those above it are missing."""
    parent, _, last = name.rpartition(".")
    try:
        importlib.import_module(parent)
    except ModuleNotFoundError:
        _put(parent, importlib.util.module_from_spec(importlib.machinery.ModuleSpec(parent, None, is_package=True)))
    sys.modules[name] = module
    setattr(sys.modules[parent], last, module)


def install(alias: str) -> None:
    package = sys.modules[_PACKAGE]
    if sys.modules.get(alias) is package:
        return
    for name in [name for name in sys.modules if name.startswith(f"{alias}.")]:  # The SDK's, if it is overruled.
        del sys.modules[name]
    sys.modules.update((alias + path, module) for path, module in _spellings(package))
    _put(alias, package)
    sys.meta_path.append(_Finder(alias))
    _put(_KERNELS, importlib.import_module(f"{_PACKAGE}._poplar.gen_popnn_ops"))
    batch_norm.accept_float16_weights()
    qr.accept_float16()
    for name in _FROM_POPLAR:
        if name not in sys.modules and importlib.util.find_spec(name) is None:
            stand_in = importlib.import_module(f"{_PACKAGE}._poplar.{name}")
            sys.modules.update((name + path, module) for path, module in _spellings(stand_in))
