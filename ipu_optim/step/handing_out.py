"""Leaving the averages in the weights for good, in a way from which training can go on.

Keras scores, saves and returns a model's weights between epochs and after `fit`, so those must be the averages. What
was trained waits in the optimizer's slots meanwhile, and is saved with them. A checksum of the weights tells that this
is so. It also tells whether anything has assigned the weights since, in which case training goes on from those.
"""

from __future__ import annotations

import contextlib
import zlib
from typing import Iterator, Optional, Sequence, Tuple

import numpy as np
import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.state.names import AVERAGE_OFFSET
from ipu_optim.step import moving_average

Session = Optional[tf.compat.v1.Session]
Pairs = Sequence[Tuple[tf.Variable, tf.Variable]]
"""Each weight with its slot."""


def hand_out(pairs: Pairs, slot: str, checksum: tf.Variable, session: Session) -> None:
    if pairs and not is_handed_out(checksum, session):
        trained, kept = _read(pairs, session)
        averages = [moving_average.as_weight(value, weight, slot) for value, weight in zip(kept, trained)]
        kept = kept if slot == AVERAGE_OFFSET else trained
        _write(pairs, averages, kept, session)
        _compat.load_values([checksum], [_checksum(_displaced(averages, kept, slot))], session)


def take_back(pairs: Pairs, slot: str, checksum: tf.Variable, session: Session) -> None:
    if not (pairs and is_handed_out(checksum, session)):
        return
    averages, kept = _read(pairs, session)
    stored = _compat.read_values([checksum], session)[0]  # Version 0.3 took it of all weights.
    untouched = stored == _checksum(_displaced(averages, kept, slot)) or stored == _checksum(averages)
    if slot == AVERAGE_OFFSET:
        offsets = kept if untouched else [np.zeros_like(value) for value in kept]
        _write(pairs, [moving_average.as_weight(-x, w, slot) for x, w in zip(offsets, averages)], offsets, session)
    else:
        trained = [moving_average.as_weight(x, w) for x, w in zip(kept, averages)]
        _write(pairs, trained if untouched else averages, averages, session)
    _compat.load_values([checksum], [0], session)


@contextlib.contextmanager
def for_a_while(pairs: Pairs, slot: str, checksum: tf.Variable | None, session: Session) -> Iterator[None]:
    """Give each weight its average's value, and its own back afterwards. The exact copies wait on the host.

    Without a checksum, the state meanwhile is that of a run which has been set to its averages.
    """
    trained, kept = _read(pairs, session) if pairs else ([], [])
    if checksum is None:
        averages = [moving_average.as_weight(value, weight, slot) for value, weight in zip(kept, trained)]
        _write(pairs, averages, [np.zeros_like(x) for x in kept] if slot == AVERAGE_OFFSET else kept, session)
    else:
        hand_out(pairs, slot, checksum, session)
    try:
        yield
    finally:
        _write(pairs, trained, kept, session)
        if checksum is not None:
            _compat.load_values([checksum], [0], session)


def _displaced(averages: Sequence[np.ndarray], kept: Sequence[np.ndarray], slot: str) -> list[np.ndarray]:
    """Leave out the weights whose slots are still fresh, since more of those may join before training goes on."""
    fresh = 0 if slot == AVERAGE_OFFSET else moving_average.UNSET
    return [average for average, value in zip(averages, kept) if np.any(value != fresh)]


def is_handed_out(checksum: tf.Variable | None, session: Session) -> bool:
    return checksum is not None and bool(_compat.read_values([checksum], session)[0])


def _checksum(values: Sequence[np.ndarray]) -> int:
    """It is never 0, and does not depend on the order of the weights, which loading may change."""
    return 1 + sum(zlib.crc32(np.asarray(value).tobytes()) for value in values) % (2**31 - 1)


def _read(pairs: Pairs, session: Session) -> list[list[np.ndarray]]:
    return [list(map(np.asarray, _compat.read_values(variables, session))) for variables in zip(*pairs)]


def _write(pairs: Pairs, weights: Sequence[np.ndarray], slots: Sequence[np.ndarray], session: Session) -> None:
    variables = [*(_compat.all_copies(weight) for weight, _ in pairs), *(slot for _, slot in pairs)]
    values = [np.asarray(value).astype(v.dtype.as_numpy_dtype) for v, value in zip(variables, [*weights, *slots])]
    _compat.load_values(variables, values, session)
