"""Small conventions of Graphcore's API for passing values."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim.cpu._engine import system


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


def feed_ordinal(device_ordinal: Any) -> int:
    """Return the device of a queue: the one given, that of the `IPUStrategy` in scope, or the first."""
    if device_ordinal is None:
        return getattr(tf.distribute.get_strategy(), system.STRATEGY_ORDINAL, 0)
    if not isinstance(device_ordinal, int) or device_ordinal < 0:
        raise ValueError(f"device_ordinal is {device_ordinal!r}: give the N of /device:IPU:N.")
    return device_ordinal
