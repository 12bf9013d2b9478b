"""The types that an IPU has, and what it does when float16 overflows (`ipu/config.py`)."""

from __future__ import annotations

from typing import Any

FLOAT_TYPES = ("float32", "float16")
FEED_TYPES = (*FLOAT_TYPES, "int32", "int8", "uint8", "bool")
"""What an infeed or an outfeed carries."""


def overflow_is_visible(behaviour: Any) -> bool:
    """Whether a `floating_point_behaviour` makes overflow a NaN that a program can go on with.

    By default it saturates, which looks finite. `oflo` stops the run at the overflow, and `inv` at the NaN.
    """
    traps = behaviour.oflo or behaviour.inv or getattr(behaviour, "set_all", False)  # A configured system has none.
    return bool(behaviour.nanoo and not traps)
