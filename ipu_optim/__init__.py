"""Optimizer functions for pipelined TensorFlow on Graphcore IPUs, with a CPU fallback.

    optimizer_function = ipu_optim.adam(learning_rate=1e-3, loss_scale=512, gradient_accumulation_count=8)
    ipu_optim.ipu.pipelining_ops.pipeline(stages, ..., **optimizer_function.pipeline_kwargs)

Names that need TensorFlow are loaded on first use. `__init__.pyi` declares them for editors.
"""

from __future__ import annotations

import importlib
from typing import Any

from ipu_optim.backend import api as _api
from ipu_optim.backend import backend, install
from ipu_optim.errors import BackendError, ConfigError, ConfigWarning, IpuWarning, RestoreError, WorkerError

__version__ = "0.4.0"

_FACTORIES = (
    *("adafactor", "adagrad", "adam", "adaml", "adamw", "lamb", "lars", "lion", "muon", "nadam", "rmsprop"),
    *("schedule_free_adamw", "sgd", "sgdm"),
)
_LAZY = {
    "OptimizerFunction": "factory",
    "Slot": "spec.slots",
    "UpdateRule": "step.rule",
    "audit": "auditing",
    "connect": "replicas.workers",
    "expose_overflow": "targets.overflow",
    "from_config": "config",
    "plan": "planning",
    **dict.fromkeys(["available", "get", "register"], "registry"),
}

__all__ = [
    "BackendError",
    "ConfigError",
    "ConfigWarning",
    "IpuWarning",
    "RestoreError",
    "WorkerError",
    "backend",
    "install",
    "ipu",
    *_FACTORIES,
    *_LAZY,
]


def __getattr__(name: str) -> Any:
    if name == "ipu":
        return _api()
    if name in _FACTORIES:
        return __getattr__("get")(name)
    if name not in _LAZY:
        raise AttributeError(f"module 'ipu_optim' has no attribute {name!r}")
    importlib.import_module("ipu_optim.optimizers")  # The registry is never seen without the built-ins.
    return getattr(importlib.import_module(f"ipu_optim.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
