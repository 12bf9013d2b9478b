"""The named schedules. Each is a frozen record of options and a pure function of the step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Dict, Optional, Tuple, Type

import msgspec
import numpy as np
from typing_extensions import Annotated, Literal

from ipu_optim.schema import REQUIRED, NonNegative, Settings, Steps, convert, option, refuse
from ipu_optim.spec.schedules.arithmetic import HOST, Arithmetic, Number

Length = Annotated[float, msgspec.Meta(ge=1)]
Offset = Annotated[float, msgspec.Meta(gt=-(2**31), lt=2**31)]
Invertible = Annotated[float, msgspec.Meta(ge=1e-30, le=1e30)]

SCHEDULES: Dict[str, Type[Schedule]] = {}


def _before_offset(key: str, value: Any) -> str | float:
    is_word = isinstance(value, str) and value[:1].isalpha()
    return convert(key, value, Literal["hold", "extrapolate"] if is_word else NonNegative)


@dataclass(frozen=True)
class Schedule(Settings):
    """A rate as a function of `x = step - offset`. Subclasses register under their `name`."""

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
        None, "The x from which the rate is scaled down, linearly to 0.", epochs="cooldown_start_epochs"
    )
    cooldown_steps: Optional[Length] = option(None, "How long that takes.", epochs="cooldown_epochs")

    def __init_subclass__(cls, name: str) -> None:
        cls.name = name
        SCHEDULES[name] = cls

    def __post_init__(self) -> None:
        self.check()
        if self.maximum is not None and self.maximum < self.minimum:
            refuse("learning_rate.maximum", self.maximum, f"it must be at least the minimum, {self.minimum:g}.")
        if (self.cooldown_start is None) != (self.cooldown_steps is None):
            key = "cooldown_steps" if self.cooldown_start is None else "cooldown_start"
            refuse(f"learning_rate.{key}", getattr(self, key), "give both cooldown_start and cooldown_steps.")
        if self.before_offset == "extrapolate":
            narrow = HOST._replace(power=lambda x, y: np.power(np.float32(x), np.float32(y)))
            with np.errstate(all="ignore"):
                if not abs(self.curve(narrow, np.float64(-self.offset))) < 1e30:
                    refuse("learning_rate.offset", self.offset, "extrapolated that far, the rate overflows. Lower it.")

    def check(self) -> None:
        """Refuse options that do not fit together."""

    def rate(self, xp: Arithmetic, step: Number) -> Number:
        x = step - self.offset
        rate = self.curve(xp, x if self.before_offset == "extrapolate" else xp.maximum(x, 0.0))
        if not isinstance(self.before_offset, str):
            rate = xp.where(x > 0, rate, self.before_offset)
        if self.cooldown_steps:
            rate = rate * (1 - xp.progress(xp.maximum(x - self.cooldown_start, 0.0), self.cooldown_steps))
        if self.maximum is not None:
            rate = xp.minimum(rate, self.maximum)
        return xp.maximum(rate, self.minimum)

    def curve(self, xp: Arithmetic, x: Number) -> Number:
        raise NotImplementedError

    def to_config(self) -> dict[str, Any]:
        config = super().to_config()
        own_first = sorted(config, key=lambda key: key in Schedule.__annotations__)
        return {"schedule": self.name, **{key: config[key] for key in own_first}}


def _initial() -> Any:
    return option(REQUIRED, "The rate at the start.")


def _decay_steps() -> Any:
    return option(
        REQUIRED,
        "The length of the decay; or give decay_epochs, or total_steps (--total-steps).",
        epochs="decay_epochs",
    )


def _final() -> Any:
    return option(0.0, "The rate at the end, and after it.")


def _check_points(boundaries: tuple[int, ...], values: tuple[float, ...], wanted: int, rule: str) -> None:
    if len(values) != wanted:
        refuse("learning_rate.values", list(values), f"give {wanted}, {rule}.")
    if any(a >= b for a, b in zip(boundaries, boundaries[1:])):
        refuse("learning_rate.boundaries", list(boundaries), "each must be greater than the one before.")


@dataclass(frozen=True)
class Constant(Schedule, name="constant"):
    """`value`"""

    value: NonNegative = option(REQUIRED, "The rate.")

    def curve(self, xp: Arithmetic, x: Number) -> Number:
        return xp.number(self.value)


@dataclass(frozen=True)
class Stepwise(Schedule, name="stepwise"):
    """`values[i]`, where `i` counts the boundaries below `x`: a boundary step keeps the old rate"""

    boundaries: Tuple[Steps, ...] = option(REQUIRED, "The last step of each rate.", epochs="boundary_epochs")
    values: Tuple[NonNegative, ...] = option(REQUIRED, "One more rate than there are boundaries.")

    def check(self) -> None:
        _check_points(self.boundaries, self.values, len(self.boundaries) + 1, "one more than there are boundaries")

    def curve(self, xp: Arithmetic, x: Number) -> Number:
        rate = xp.number(self.values[0])
        for boundary, value in zip(self.boundaries, self.values[1:]):
            rate = xp.where(x > boundary, value, rate)
        return rate


@dataclass(frozen=True)
class Interpolated(Schedule, name="interpolated"):
    """`values[i]` at `x = boundaries[i]`, joined by straight lines or half cosines"""

    boundaries: Tuple[Steps, ...] = option(REQUIRED, "The step of each rate.", epochs="boundary_epochs")
    values: Tuple[NonNegative, ...] = option(REQUIRED, "As many rates as there are boundaries.")
    shape: Literal["linear", "cosine"] = option("linear", "What joins two rates.")

    def check(self) -> None:
        if not self.boundaries:
            refuse("learning_rate.boundaries", [], "give at least one.")
        _check_points(self.boundaries, self.values, len(self.boundaries), "one for each boundary")

    def curve(self, xp: Arithmetic, x: Number) -> Number:
        rate = xp.number(self.values[0])
        for start, end, first, last in zip(self.boundaries, self.boundaries[1:], self.values, self.values[1:]):
            progress = xp.progress(x - start, end - start)
            share = xp.half_cosine(progress) if self.shape == "cosine" else 1 - progress
            rate = xp.where(x > start, last + (first - last) * share, rate)
        return rate


@dataclass(frozen=True)
class Exponential(Schedule, name="exponential"):
    """`initial * decay_rate ** (x / decay_steps)`"""

    initial: NonNegative = _initial()
    decay_rate: NonNegative = option(REQUIRED, "The factor per decay_steps, at most 1.")
    decay_steps: Length = _decay_steps()
    staircase: bool = option(False, "Round the exponent down.")

    def check(self) -> None:
        if self.decay_rate > 1:
            refuse("learning_rate.decay_rate", self.decay_rate, "the rate would grow without end; use at most 1.")

    def curve(self, xp: Arithmetic, x: Number) -> Number:
        exponent = xp.periods(x, self.decay_steps) if self.staircase else x / self.decay_steps
        return self.initial * xp.power(self.decay_rate, exponent)


@dataclass(frozen=True)
class Polynomial(Schedule, name="polynomial"):
    """`final + (initial - final) * (1 - x / decay_steps) ** power`"""

    initial: NonNegative = _initial()
    decay_steps: Length = _decay_steps()
    final: NonNegative = _final()
    power: NonNegative = option(1.0, "1 is a straight line.")
    cycle: bool = option(False, "Past the end, stretch decay_steps to its next multiple.")

    def curve(self, xp: Arithmetic, x: Number) -> Number:
        length = self.decay_steps
        if self.cycle:
            length = length * (1 + xp.periods(xp.maximum(x - 1, 0.0), length))
        return self.final + (self.initial - self.final) * xp.power(1 - xp.progress(x, length), self.power)


@dataclass(frozen=True)
class Cosine(Schedule, name="cosine"):
    """`final + (initial - final) * (1 + cos(pi * x / decay_steps)) / 2`"""

    initial: NonNegative = _initial()
    decay_steps: Length = _decay_steps()
    final: NonNegative = _final()

    def curve(self, xp: Arithmetic, x: Number) -> Number:
        return self.final + (self.initial - self.final) * xp.half_cosine(xp.progress(x, self.decay_steps))


@dataclass(frozen=True)
class InverseLinear(Schedule, name="inverse_linear"):
    """`1 / rate` goes in a straight line from `1 / initial` to `1 / final`"""

    initial: Invertible = _initial()
    decay_steps: Length = _decay_steps()
    final: Invertible = option(REQUIRED, "The rate at the end, and after it; above 0.")

    def curve(self, xp: Arithmetic, x: Number) -> Number:
        progress = xp.progress(xp.maximum(x, 0.0), self.decay_steps)
        return 1 / ((1 - progress) / self.initial + progress / self.final)


@dataclass(frozen=True)
class InverseSqrt(Schedule, name="inverse_sqrt"):
    """`initial * sqrt(hold_steps / max(x, hold_steps))`"""

    initial: NonNegative = _initial()
    hold_steps: Length = option(1.0, "The step at which the rate starts to fall.", epochs="hold_epochs")

    def curve(self, xp: Arithmetic, x: Number) -> Number:
        return self.initial * xp.power(self.hold_steps / xp.maximum(x, self.hold_steps), 0.5)


@dataclass(frozen=True)
class Power(Schedule, name="power"):
    """`initial * max(x, 1) ** power`"""

    initial: NonNegative = _initial()
    power: float = option(-0.5, "The exponent, at most 0.")

    def check(self) -> None:
        if self.power > 0:
            refuse("learning_rate.power", self.power, "the rate would grow without end; use at most 0.")

    def curve(self, xp: Arithmetic, x: Number) -> Number:
        return self.initial * xp.power(xp.maximum(x, 1.0), self.power)
