"""Serves the fallback under Graphcore's module names, and explains the names that it lacks."""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any, Iterator

from ipu_optim.cpu._compat import batch_norm, devices, qr

_PACKAGE = __name__.rpartition(".")[0]
_SERVED = f"{_PACKAGE}.ipu"
_FROM_POPLAR = ("popdist", "libpvti")
_KERNELS = "tensorflow.compiler.plugin.poplar.ops.gen_popnn_ops"
_OLD_SETTERS = (
    "create_ipu_config auto_select_ipus select_ipus set_compilation_options set_convolution_options set_gcl_options "
    "set_experimental_multi_replica_distribution_options set_floating_point_behaviour_options set_io_tile_options "
    "set_ipu_connection_type set_ipu_model_options set_matmul_options set_norm_options set_optimization_options "
    "set_pooling_options set_recomputation_options set_report_options set_serialization_options"
)
_USE_IPU_CONFIG = "Set the attributes of an ipu.config.IPUConfig, and call its configure_ipu_system()."
_REMOVED = {
    **{f".utils.{name}": _USE_IPU_CONFIG for name in _OLD_SETTERS.split()},
    ".keras": "Use keras.ipu, and the layers and optimizers of ipu_tensorflow_addons.",
    **dict.fromkeys((".rnn_ops", ".ops.rnn_ops"), "Use the layers of ipu_tensorflow_addons.v1."),
}
"""What earlier SDKs had, with what took its place."""


def _spellings(module: ModuleType, path: str = "") -> Iterator[tuple[str, ModuleType]]:
    """Yield each public module, under every dotted path that leads to it."""
    yield path, module
    is_package = module.__spec__ and module.__spec__.parent == module.__name__
    for name, value in list(vars(module).items()) if is_package else ():
        if isinstance(value, ModuleType) and value.__name__.startswith(_PACKAGE) and not name.startswith("_"):
            yield from _spellings(value, f"{path}.{name}")


def _lacks(path: str) -> str:
    if path in _REMOVED:
        return f"ipu{path} was removed from Graphcore's SDK before 3.4, so the fallback lacks it. {_REMOVED[path]}"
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


@functools.lru_cache(maxsize=None)
def served() -> ModuleType:
    """Return the module that stands for `tensorflow.python.ipu`.

    It is not this package, whose `keras` and `hooks` could then be imported from it. The SDK has neither.
    """
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(_SERVED, None, is_package=True))
    public = {name: value for name, value in vars(sys.modules[_PACKAGE]).items() if not name.startswith("_")}
    vars(module).update({name: value for name, value in public.items() if name not in ("keras", "hooks")})
    vars(module)["__getattr__"] = functools.partial(missing_attribute, sys.modules[_PACKAGE])
    for _, each in _spellings(module):
        vars(each).setdefault("__getattr__", functools.partial(missing_attribute, each))
        vars(each).setdefault("__path__", [])  # `from module import name` only asks the finders of a package.
    sys.modules[_SERVED] = module
    sys.meta_path += [_Finder(_SERVED), _Finder(_PACKAGE)]
    return module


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
    package = served()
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
    devices.list_ipus()
    for name in _FROM_POPLAR:
        if name not in sys.modules and importlib.util.find_spec(name) is None:
            stand_in = importlib.import_module(f"{_PACKAGE}._poplar.{name}")
            sys.modules.update((name + path, module) for path, module in _spellings(stand_in))
