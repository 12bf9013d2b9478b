"""Other libraries, each optional. A module here has the tasks `update(work)` and `training(work)`."""

from __future__ import annotations

import functools
import importlib
from typing import Any, Callable

from benchmarks.timing import Contestant, Effort, Unavailable

_PEERS = {
    "Keras 3": ("with_keras", {"jit_compile": False}),
    "Keras 3, XLA": ("with_keras", {"jit_compile": True}),
    "optax": ("with_optax", {}),
    "PyTorch": ("with_torch", {}),
}


def builder(peer: str, task: str, work: Any) -> Callable[[], Contestant]:
    """Import a peer now, so that this is not timed, and return what builds its contestant."""
    module, options = _PEERS[peer]
    try:
        return functools.partial(getattr(importlib.import_module(f"{__name__}.{module}"), task), work, **options)
    except ImportError as error:
        return functools.partial(_unavailable, f"it is not installed ({error})")


def builders(task: str, work: Any, effort: Effort) -> dict[str, Callable[[], Contestant]]:
    return {peer: builder(peer, task, work) for peer in _PEERS if effort.peers}


def _unavailable(reason: str) -> Contestant:
    raise Unavailable(reason)
