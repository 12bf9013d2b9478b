"""Static and dynamic loss scales."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping

import msgspec
import tensorflow as tf
from typing_extensions import Annotated

from ipu_optim import schema
from ipu_optim.errors import ConfigError
from ipu_optim.schema import Count, option

Scale = Annotated[float, msgspec.Meta(ge=2.0**-40, le=2.0**40)]


@dataclass(frozen=True)
class DynamicLossScale(schema.Settings):
    """A scale that shrinks on overflow, and grows after a run of finite updates."""

    initial: Scale = option(2.0**15, "The scale at the start.")
    growth_interval: Count = option(2000, "How many finite updates in a row make it grow.")
    growth_factor: Annotated[float, msgspec.Meta(gt=1)] = option(2.0, "What it then grows by.")
    backoff_factor: Annotated[float, msgspec.Meta(gt=0, lt=1)] = option(0.5, "What an overflow shrinks it by.")
    minimum: Scale = option(1.0, "Its floor.")
    maximum: Scale = option(2.0**24, "Its ceiling.")

    def __post_init__(self) -> None:
        if not self.minimum <= self.initial <= self.maximum:
            bounds = f"minimum ({self.minimum:g}) and maximum ({self.maximum:g})"
            schema.refuse("loss_scale.initial", self.initial, f"set it between {bounds}.")

    def advance(self, scale: tf.Tensor, streak: tf.Tensor, finite: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the next scale, and the next count of finite updates since the scale last changed."""
        streak = tf.where(finite, streak + 1, 0)
        grow = streak >= self.growth_interval
        factor = tf.where(finite, tf.where(grow, self.growth_factor, 1.0), self.backoff_factor)
        return tf.clip_by_value(scale * factor, self.minimum, self.maximum), tf.where(grow, 0, streak)


def parse_loss_scale(key: str, value: Any) -> float | DynamicLossScale:
    if isinstance(value, str) and value.lower() == "dynamic":
        return DynamicLossScale()
    if isinstance(value, Mapping):
        return schema.parse_record(DynamicLossScale, key, value)
    try:
        return float(schema.convert(key, value, Scale))
    except ConfigError:
        pass
    schema.refuse(key, value, "give a positive number (2**-40 to 2**40), 'dynamic', or a dynamic scale's options.")
