"""An exponential moving average of the weights."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim import _compat, schema
from ipu_optim.schema import Fraction, Steps, option

SLOT = "average"
UNSET = 2.0**127
"""What the slot holds until its weight's first update. Only then is it known what was loaded into the weight."""


@dataclass(frozen=True)
class MovingAverage(schema.Settings):
    """`average += (1 - decay) * (weight - average)` after each update, starting from the first weights."""

    decay: Fraction = option(0.999, "The share of the old average that an update keeps.")
    start_step: Steps = option(0, "Until this step the average equals the weights.")
    dynamic_decay: bool = option(False, "Use at most (1 + n) / (10 + n) as the decay of the n-th update.")

    def decay_at(self, updates: tf.Tensor) -> tf.Tensor:
        """Return the decay for the update that follows `updates` earlier ones."""
        n = tf.cast(updates - self.start_step, tf.float32)
        decay = tf.minimum(self.decay, (1 + n) / (10 + n)) if self.dynamic_decay else self.decay
        return tf.where(n < 0, 0.0, decay)


def parse_moving_average(key: str, value: Any) -> MovingAverage | None:
    if value is None:
        return None
    if isinstance(value, Mapping):
        return schema.parse_record(MovingAverage, key, value)
    return MovingAverage(schema.convert(key, value, Fraction))


def current(average: tf.Variable, weight: tf.Variable) -> tf.Tensor:
    value = average.read_value()
    return tf.where(tf.equal(value, UNSET), tf.cast(weight, tf.float32), value)


@contextlib.contextmanager
def swapped_in(pairs: Sequence[tuple[tf.Variable, tf.Variable]], session: Any) -> Iterator[None]:
    """Give each weight its average's value, and its own back afterwards. The copies wait on the host."""
    weights = [_compat.all_copies(weight) for weight, _ in pairs]
    originals = _compat.read_values(weights, session)
    averages = _compat.read_values([average for _, average in pairs], session)
    values = [np.where(a == UNSET, w, a).astype(w.dtype) for w, a in zip(originals, averages)]
    _compat.load_values(weights, values, session)
    try:
        yield
    finally:
        _compat.load_values(weights, originals, session)
