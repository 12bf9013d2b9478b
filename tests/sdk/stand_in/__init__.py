"""Puts the stand-in where Graphcore's TensorFlow has its own package, and takes it away again."""

import contextlib
import importlib
import sys
import weakref
from pathlib import Path

import pytest

import ipu_optim
from ipu_optim.backend import choice
from ipu_optim.targets import overflow
from tests import harness

tensorflow_python = importlib.import_module("tensorflow.python")
NAME = "tensorflow.python.ipu"
SITE = Path(__file__).with_name("site")
_loaded = {}  # Its ops can be registered only once in a process.


def _take_modules():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if f"{name}.".startswith(f"{NAME}.")}


@contextlib.contextmanager
def searched_in(folder, modules=None):
    """Make the backend choose afresh, with TensorFlow looking for its package `ipu` in `folder`."""
    ipu_optim.available()  # Whatever is imported now keeps the fallback.
    others = _take_modules()
    sys.modules.update(modules or {})
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tensorflow_python, "__path__", [*tensorflow_python.__path__, str(folder)])
            patch.setattr(tensorflow_python, "ipu", (modules or {}).get(NAME), raising=False)
            patch.setattr(overflow, "_exposed", weakref.WeakValueDictionary())
            for variable in "IPU_OPTIM_BACKEND", "TF_POPLAR_FLAGS":
                patch.delenv(variable, raising=False)
            for name in "libpvti", "popdist":  # An earlier install() has put the fallback's there.
                patch.delitem(sys.modules, name, raising=False)
            choice.cache_clear()
            yield patch
    finally:
        _take_modules()
        choice.cache_clear()
        choice()  # Before the fallback is back under the SDK's name, where it would pass for the SDK.
        sys.modules.update(others)


@contextlib.contextmanager
def in_use():
    with searched_in(Path(__file__).parent, _loaded) as patch:
        sdk = importlib.import_module(NAME)
        importlib.import_module(f"{NAME}.distributed.popdist_strategy")
        _loaded.update(_take_modules())
        sys.modules.update(_loaded)
        sdk.config.reset_ipu_configuration()
        sdk._device.log = sdk.log = sdk._device.Log()
        patch.setattr(harness, "ipu", sdk)
        patch.setattr(harness, "SEQUENTIAL", sdk.pipelining_ops.PipelineSchedule.Sequential)
        yield sdk
