"""Small conventions of Graphcore's API for passing values."""

from __future__ import annotations

from typing import Any


def as_list(values: Any) -> list[Any]:
    return list(values) if isinstance(values, (list, tuple)) else [values]


def flattened(values: Any) -> list[Any]:
    if isinstance(values, (list, tuple, range)):
        return [leaf for value in values for leaf in flattened(value)]
    return [values]


def spread(element: Any) -> tuple[list[Any], dict[str, Any]]:
    """Turn an infeed's element into arguments. A dict with string keys gives keyword arguments."""
    values = as_list(element)
    if len(values) == 1 and isinstance(values[0], dict) and all(isinstance(key, str) for key in values[0]):
        return [], values[0]
    return values, {}


def check_ordinal(device_ordinal: Any) -> None:
    if device_ordinal is not None and (not isinstance(device_ordinal, int) or device_ordinal < 0):
        raise ValueError(f"device_ordinal is {device_ordinal!r}: give the N of /device:IPU:N.")
