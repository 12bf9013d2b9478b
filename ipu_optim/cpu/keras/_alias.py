"""Serves this package as `keras.ipu`, under each name that Keras goes by.

It imports no Keras: a program may still choose one, with `TF_USE_LEGACY_KERAS`.
"""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import re
import sys
from types import ModuleType
from typing import Any

import wrapt

_PACKAGE = __name__.rpartition(".")[0]
_ALIAS = re.compile(r"(?:(?:tensorflow|keras|tf_keras)(?:\.api|\._v2|\._tf_keras)*\.)?(?:tf_)?keras\.ipu((?:\.\w+)*)")
_KERAS = (
    "keras",
    "keras._tf_keras.keras",
    "keras.api._tf_keras.keras",
    "keras.api._v2.keras",
    "tensorflow.keras",
    "tf_keras",
    "tf_keras.api._v2.keras",
)


class _Importer:
    def find_spec(self, name: str, path: Any = None, *_: Any) -> importlib.machinery.ModuleSpec | None:
        match = _ALIAS.fullmatch(name)
        if match is None:
            return None
        if match[1] and importlib.machinery.PathFinder.find_spec(name, path) is None:
            raise ModuleNotFoundError(f"ipu_optim's CPU fallback has no keras.ipu{match[1]}.", name=name)
        return importlib.machinery.ModuleSpec(name, self, loader_state=_PACKAGE + match[1])  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


def _add_attribute(keras: ModuleType) -> None:
    keras.ipu = sys.modules[_PACKAGE]  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=None)
def install() -> None:
    for name in list(filter(_ALIAS.fullmatch, sys.modules)):  # The SDK's, if it is overruled.
        del sys.modules[name]
    sys.meta_path.insert(0, _Importer())
    for name in _KERAS:
        wrapt.register_post_import_hook(_add_attribute, name)
