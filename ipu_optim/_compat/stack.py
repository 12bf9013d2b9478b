"""The call stack, which is the only place where some of TensorFlow's and the SDK's wrappers show."""

from __future__ import annotations

import re
import sys
from types import FrameType
from typing import Iterator


def callers(module: str) -> Iterator[FrameType]:
    """Yield the running frames of the modules whose names match this regular expression, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if re.fullmatch(module, frame.f_globals.get("__name__") or ""):
            yield frame
        frame = frame.f_back
