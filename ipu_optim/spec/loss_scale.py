"""Loss scales that change during a run: by overflow, or by the sizes of the gradients."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, Optional

import msgspec
import tensorflow as tf
from typing_extensions import Annotated, Literal

from ipu_optim import _compat, schema
from ipu_optim.errors import ConfigError
from ipu_optim.schema import Count, Fraction, Positive, Steps, option
from ipu_optim.spec import changing

Scale = Annotated[float, msgspec.Meta(ge=2.0**-40, le=2.0**40)]
_FIRST_UPDATES = 16


@dataclass(frozen=True)
class DynamicLossScale(schema.Settings):
    """A scale that shrinks on overflow, and grows after a run of finite updates."""

    mode: Literal["dynamic", "auto"] = option("dynamic", "What steers the scale: overflow, or the gradients' sizes.")
    initial: Scale = option(2.0**15, "The scale at the start.")
    growth_interval: Count = option(2000, "How many finite updates in a row make it grow.")
    growth_factor: Annotated[float, msgspec.Meta(gt=1)] = option(2.0, "What it then grows by.")
    backoff_factor: Annotated[float, msgspec.Meta(gt=0, lt=1)] = option(0.5, "What an overflow shrinks it by.")
    minimum: Optional[Scale] = option(None, "Its floor. Unset, it is 1, or 2**-12 with a weight output.")
    maximum: Scale = option(2.0**24, "Its ceiling.")

    def __post_init__(self) -> None:
        if not (self.minimum or 0) <= self.initial <= self.maximum:
            bounds = f"minimum ({self.floor(weighted=False):g}) and maximum ({self.maximum:g})"
            schema.refuse("loss_scale.initial", self.initial, f"set it between {bounds}.")

    def floor(self, *, weighted: bool) -> float:
        """A `weighted` loss is multiplied by its number of tokens, which the scale may have to undo."""
        return self.minimum or min(self.initial, 2.0**-12 if weighted else 1.0)

    def advance(self, scale: tf.Tensor, streak: tf.Tensor, finite: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the next scale, and the next count of finite updates since the scale last changed."""
        streak = tf.where(finite, streak + 1, 0)
        grow = streak >= self.growth_interval
        return self._moved(scale, finite, grow), tf.where(grow, 0, streak)

    def _moved(self, scale: tf.Tensor, fits: tf.Tensor, grow: tf.Tensor) -> tf.Tensor:
        factor = tf.where(fits, tf.where(grow, self.growth_factor, 1.0), self.backoff_factor)
        return tf.minimum(scale * factor, self.maximum)


@dataclass(frozen=True)
class AutoLossScale(DynamicLossScale):
    """A scale that shrinks when gradients come near float16's limit, so that it need not see them overflow."""

    initial: Scale = option(1.0, "The scale at the start. In the first 16 updates it may grow at each one.")
    growth_interval: Count = option(8, "How many updates in a row with room to spare make it grow.")
    backoff_factor: Annotated[float, msgspec.Meta(gt=0, lt=1)] = option(0.5, "What it shrinks by without that room.")
    maximum: Scale = option(2.0**15, "Its ceiling.")
    edge: Positive = option(2.0**13, "An element of the scaled gradients' sum is large above this magnitude.")
    share: Fraction = option(1e-5, "There is no room if more than this share of the elements are large.")
    overflow_wait: Steps = option(500, "After an overflow that was seen, how many more updates until it grows.")

    def steer(
        self, scale: tf.Tensor, streak: tf.Tensor, finite: Any, large_share: tf.Tensor, updates: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the next scale, and the next count of updates towards its growth. `updates` came before this one."""
        calm = tf.logical_and(finite, large_share <= self.share)
        # An overflow that the sizes did not foretell was in an activation's gradient. Growing would soon repeat it.
        streak = tf.where(calm, streak + 1, tf.where(finite, tf.minimum(streak, 0), -self.overflow_wait))
        grow = streak >= tf.where(updates < _FIRST_UPDATES, 1, self.growth_interval)
        return self._moved(scale, calm, grow), tf.where(grow, 0, streak)


def parse_loss_scale(key: str, value: Any) -> float | DynamicLossScale | changing.Changing | None:
    if value is None:
        return None
    if isinstance(value, str) and value.strip().lower() in ("dynamic", "auto"):
        value = {"mode": value}
    if isinstance(value, Mapping) and "schedule" not in value:
        is_auto = str(value.get("mode")).strip().lower() == "auto"
        return schema.parse_record(AutoLossScale if is_auto else DynamicLossScale, key, value)
    if changing.changes(value) or tf.is_tensor(value) or _compat.is_variable(value):
        return changing.parser(Scale)(key, value)
    try:
        return float(schema.convert(key, value, Scale))
    except ConfigError:
        pass
    problem = "give a positive number (2**-40 to 2**40), a schedule, 'dynamic', 'auto', or the options of either."
    schema.refuse(key, value, problem)
