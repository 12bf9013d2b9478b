"""A small training loop around the factories: checkpoints, rate control and tuning. Nothing else needs it.

Names are loaded on first use, so that the command line starts without TensorFlow.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ipu_optim.training.errors import Interrupted, TrainingError

if TYPE_CHECKING:
    from ipu_optim.training.evaluation import evaluate
    from ipu_optim.training.loop import train
    from ipu_optim.training.newbob import Newbob
    from ipu_optim.training.storage.warm_start import warm_start
    from ipu_optim.training.task import Task
    from ipu_optim.training.tuning.study import tune

__all__ = ["Interrupted", "Newbob", "Task", "TrainingError", "evaluate", "train", "tune", "warm_start"]

_MODULES = {
    "Newbob": "newbob",
    "Task": "task",
    "evaluate": "evaluation",
    "train": "loop",
    "tune": "tuning.study",
    "warm_start": "storage.warm_start",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
