"""The `PipelineStage` that is in force, and the marks that it leaves on layers and on their calls."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Iterator

import tensorflow as tf

from ipu_optim.cpu._engine import system

_MARK = "_ipu_optim_stage"


class _Current(threading.local):
    stage: int | None = None
    scopes = 0
    """How many have been entered so far."""
    suspended = False


current = _Current()


def mark(thing: Any) -> None:
    if current.stage is not None:
        vars(thing)[_MARK] = current.stage


def stage_of(*things: Any) -> int | None:
    """Return the mark of the first that has one."""
    return next((vars(thing)[_MARK] for thing in things if _MARK in vars(thing)), None)


def extends_models() -> bool:
    """Whether a model that is made now gets Graphcore's methods."""
    asked = getattr(tf.distribute.get_strategy(), system.EXTENDS_KERAS, False)
    return asked and not current.suspended and tf.compat.v1.executing_eagerly_outside_functions()


@contextlib.contextmanager
def making_inner_model() -> Iterator[None]:
    """Leave alone a model that only serves as another's graph."""
    before, current.suspended = current.suspended, True
    try:
        yield
    finally:
        current.suspended = before
