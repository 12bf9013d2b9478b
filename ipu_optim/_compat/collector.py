"""Asking Python's garbage collector for objects that TensorFlow and Keras do not list."""

from __future__ import annotations

import gc
from typing import Any


def referrers_of(*objects: Any) -> list[Any]:
    """Return what refers to any of these.

    On Python 3.11 an eager tensor makes its `__dict__` when it is first visited. That can start a collection, which
    relinks the lists that are being walked, and the process crashes. Hence the pause.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return gc.get_referrers(*objects)
    finally:
        if was_enabled:
            gc.enable()
