"""What all schedules share: an offset, a cooldown and bounds around a curve."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Dict, Optional, Type

import msgspec
import numpy as np
from typing_extensions import Annotated, Literal

from ipu_optim.schema import Count, NonNegative, Settings, convert, option, refuse
from ipu_optim.spec.schedules.arithmetic import HOST, Arithmetic, Number

Length = Annotated[float, msgspec.Meta(ge=1)]
Offset = Annotated[float, msgspec.Meta(gt=-(2**31), lt=2**31)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]

SCHEDULES: Dict[str, Type[Schedule]] = {}


def _before_offset(key: str, value: Any) -> str | float:
    is_word = isinstance(value, str) and value[:1].isalpha()
    return convert(key, value, Literal["hold", "extrapolate"] if is_word else NonNegative)


@dataclass(frozen=True)
class Schedule(Settings):
    """A rate as a function of `x = speed * step - offset`. Subclasses register under their `name`."""

    name: ClassVar[str]
    offset: Offset = option(0.0, "The step at which the schedule starts.", epochs="offset_epochs")
    before_offset: Any = option(
        "hold",
        "Until the offset: hold the first rate, extrapolate the formula, or use this number.",
        parser=_before_offset,
    )
    minimum: NonNegative = option(0.0, "A floor under the rate.")
    maximum: Optional[NonNegative] = option(None, "A ceiling over the rate.")
    cooldown_start: Optional[Offset] = option(
        None,
        "The x from which the rate is scaled down, linearly to 0. Unset, that ends at total_steps.",
        epochs="cooldown_start_epochs",
    )
    cooldown_steps: Optional[Length] = option(
        None,
        "How long that takes; or give cooldown_epochs, or cooldown_fraction of total_steps.",
        epochs="cooldown_epochs",
        fraction="cooldown_fraction",
    )
    interval: Count = option(1, "The rate changes only every so many steps.", epochs="interval_epochs")
    speed: Count = option(1, "How far x moves at each step, for lengths that count micro-batches.")
    time_decay: NonNegative = option(0.0, "Divide the rate by 1 + time_decay * step, as Keras 2.6's decay does.")

    def __init_subclass__(cls, name: str) -> None:
        cls.name = name
        SCHEDULES[name] = cls

    def __post_init__(self) -> None:
        self.check()
        if self.maximum is not None and self.maximum < self.minimum:
            refuse("learning_rate.maximum", self.maximum, f"it must be at least the minimum, {self.minimum:g}.")
        if self.cooldown_start is not None and self.cooldown_steps is None:
            refuse("learning_rate.cooldown_start", self.cooldown_start, "give both cooldown_start and cooldown_steps.")
        if self.cooldown_start is None and self.cooldown_steps is not None:
            problem = "it counts back from the end of the run. Give total_steps (--total-steps), or cooldown_start."
            refuse("learning_rate.cooldown_steps", self.cooldown_steps, problem)
        if self.before_offset == "extrapolate":
            narrow = HOST._replace(power=lambda x, y: np.power(np.float32(x), np.float32(y)))
            with np.errstate(all="ignore"):
                if not abs(self.curve(narrow, np.float64(-self.offset))) < 1e30:
                    refuse("learning_rate.offset", self.offset, "extrapolated that far, the rate overflows. Lower it.")

    def check(self) -> None:
        """Refuse options that do not fit together."""

    def rate(self, xp: Arithmetic, step: Number) -> Number:
        step = xp.held(step, self.interval)
        x = (step if self.speed == 1 else self.speed * step) - self.offset
        rate = self.curve(xp, x if self.before_offset == "extrapolate" else xp.maximum(x, 0.0))
        if not isinstance(self.before_offset, str):
            rate = xp.where(x > 0, rate, self.before_offset)
        if self.cooldown_steps:
            rate = rate * (1 - xp.progress(xp.maximum(x - self.cooldown_start, 0.0), self.cooldown_steps))
        if self.time_decay:
            rate = rate / (1 + self.time_decay * step)
        if self.maximum is not None:
            rate = xp.minimum(rate, self.maximum)
        return xp.maximum(rate, self.minimum)

    def curve(self, xp: Arithmetic, x: Number) -> Number:
        raise NotImplementedError

    def to_config(self) -> dict[str, Any]:
        config = super().to_config()
        own_first = sorted(config, key=lambda key: key in Schedule.__annotations__)
        return {"schedule": self.name, **{key: config[key] for key in own_first}}
