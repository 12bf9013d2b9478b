"""The options of a moving average of the weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping

import tensorflow as tf

from ipu_optim import schema
from ipu_optim.schema import Fraction, Steps, option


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
