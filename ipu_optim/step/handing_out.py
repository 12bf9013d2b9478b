"""Leaving the averages in the weights for good, in a way from which training can go on.

Keras scores, saves and returns a model's weights between epochs and after `fit`, so those must be the averages. What
was trained waits in the optimizer's slots meanwhile, and is saved with them. A checksum of the weights tells that this
is so. It also tells whether anything has assigned the weights since, in which case training goes on from those.
"""

from __future__ import annotations

import zlib
from typing import Any, Sequence, Tuple

import numpy as np
import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.step import moving_average

CHECKSUM = "average_checksum"
"""The name of the scalar, which is 0 while the weights are the trained ones."""

Pairs = Sequence[Tuple[tf.Variable, tf.Variable]]
"""Each weight with its slot."""


def hand_out(pairs: Pairs, slot: str, checksum: tf.Variable, session: Any) -> None:
    if pairs and not is_handed_out(checksum, session):
        trained, kept = _read(pairs, session)
        averages = [moving_average.as_weight(value, weight, slot) for value, weight in zip(kept, trained)]
        _write(pairs, averages, kept if slot == moving_average.OFFSET else trained, session)
        _compat.load_values([checksum], [_checksum(averages)], session)


def take_back(pairs: Pairs, slot: str, checksum: tf.Variable, session: Any) -> None:
    if not (pairs and is_handed_out(checksum, session)):
        return
    averages, kept = _read(pairs, session)
    untouched = _compat.read_values([checksum], session)[0] == _checksum(averages)
    if slot == moving_average.OFFSET:
        offsets = kept if untouched else [np.zeros_like(value) for value in kept]
        _write(pairs, [moving_average.as_weight(-x, w, slot) for x, w in zip(offsets, averages)], offsets, session)
    else:
        _write(pairs, kept if untouched else averages, averages, session)
    _compat.load_values([checksum], [0], session)


def is_handed_out(checksum: tf.Variable | None, session: Any) -> bool:
    return checksum is not None and bool(_compat.read_values([checksum], session)[0])


def _checksum(values: Sequence[np.ndarray]) -> int:
    """It is never 0, and does not depend on the order of the weights, which loading may change."""
    return 1 + sum(zlib.crc32(np.asarray(value).tobytes()) for value in values) % (2**31 - 1)


def _read(pairs: Pairs, session: Any) -> list[list[np.ndarray]]:
    return [list(map(np.asarray, _compat.read_values(variables, session))) for variables in zip(*pairs)]


def _write(pairs: Pairs, weights: Sequence[np.ndarray], slots: Sequence[np.ndarray], session: Any) -> None:
    variables = [*(_compat.all_copies(weight) for weight, _ in pairs), *(slot for _, slot in pairs)]
    values = [value.astype(v.dtype.as_numpy_dtype) for v, value in zip(variables, [*weights, *slots])]
    _compat.load_values(variables, values, session)
