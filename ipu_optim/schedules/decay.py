"""The named schedules. Each is a frozen record of options and a pure function of the step."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Dict, Tuple, Type

from ipu_optim.schedules.arithmetic import Arithmetic, Number
from ipu_optim.schema import REQUIRED, NonNegative, Positive, Settings, Steps, option, refuse

SCHEDULES: Dict[str, Type[Schedule]] = {}


@dataclass(frozen=True)
class Schedule(Settings):
    """A rate as a function of `x = max(step - offset, 0)`. Subclasses register under their `name`."""

    name: ClassVar[str]
    offset: float = option(0.0, "The step at which the schedule starts.", epochs="offset_epochs")
    minimum: NonNegative = option(0.0, "A floor under the rate.")

    def __init_subclass__(cls, name: str) -> None:
        cls.name = name
        SCHEDULES[name] = cls

    def rate(self, xp: Arithmetic, step: Number) -> Number:
        return xp.maximum(self.curve(xp, xp.maximum(step - self.offset, 0.0)), self.minimum)

    def curve(self, xp: Arithmetic, x: Number) -> Number:
        raise NotImplementedError

    def to_config(self) -> dict[str, Any]:
        return {"schedule": self.name, **super().to_config()}


def _initial() -> Any:
    return option(REQUIRED, "The rate at the start.")


def _decay_steps() -> Any:
    return option(REQUIRED, "The length of the decay; or give decay_epochs or total_steps.", epochs="decay_epochs")


def _final() -> Any:
    return option(0.0, "The rate at the end, and after it.")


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

    def __post_init__(self) -> None:
        if len(self.values) != len(self.boundaries) + 1:
            wanted = len(self.boundaries) + 1
            refuse("learning_rate.values", self.values, f"give {wanted}, one more than there are boundaries.")
        if any(a >= b for a, b in zip(self.boundaries, self.boundaries[1:])):
            refuse("learning_rate.boundaries", self.boundaries, "each must be greater than the one before.")

    def curve(self, xp: Arithmetic, x: Number) -> Number:
        rate = xp.number(self.values[0])
        for boundary, value in zip(self.boundaries, self.values[1:]):
            rate = xp.where(x > boundary, value, rate)
        return rate


@dataclass(frozen=True)
class Exponential(Schedule, name="exponential"):
    """`initial * decay_rate ** (x / decay_steps)`"""

    initial: NonNegative = _initial()
    decay_rate: NonNegative = option(REQUIRED, "The factor per decay_steps, at most 1.")
    decay_steps: Positive = _decay_steps()
    staircase: bool = option(False, "Round the exponent down.")

    def __post_init__(self) -> None:
        if self.decay_rate > 1:
            refuse("learning_rate.decay_rate", self.decay_rate, "the rate would grow without end; use at most 1.")

    def curve(self, xp: Arithmetic, x: Number) -> Number:
        exponent = xp.periods(x, self.decay_steps) if self.staircase else x / self.decay_steps
        return self.initial * xp.power(self.decay_rate, exponent)


@dataclass(frozen=True)
class Polynomial(Schedule, name="polynomial"):
    """`final + (initial - final) * (1 - x / decay_steps) ** power`"""

    initial: NonNegative = _initial()
    decay_steps: Positive = _decay_steps()
    final: NonNegative = _final()
    power: NonNegative = option(1.0, "1 is a straight line.")
    cycle: bool = option(False, "Past the end, stretch decay_steps to its next multiple.")

    def curve(self, xp: Arithmetic, x: Number) -> Number:
        length = self.decay_steps
        if self.cycle:
            length = length * (1 + xp.periods(xp.maximum(x - 0.5, 0.0), length))
        return self.final + (self.initial - self.final) * xp.power(1 - xp.progress(x, length), self.power)


@dataclass(frozen=True)
class Cosine(Schedule, name="cosine"):
    """`final + (initial - final) * (1 + cos(pi * x / decay_steps)) / 2`"""

    initial: NonNegative = _initial()
    decay_steps: Positive = _decay_steps()
    final: NonNegative = _final()

    def curve(self, xp: Arithmetic, x: Number) -> Number:
        share = (1 + xp.cos(math.pi * xp.progress(x, self.decay_steps))) / 2
        return self.final + (self.initial - self.final) * share


@dataclass(frozen=True)
class InverseSqrt(Schedule, name="inverse_sqrt"):
    """`initial * sqrt(hold_steps / max(x, hold_steps))`"""

    initial: NonNegative = _initial()
    hold_steps: Positive = option(1.0, "The step at which the rate starts to fall.", epochs="hold_epochs")

    def curve(self, xp: Arithmetic, x: Number) -> Number:
        return self.initial * xp.power(self.hold_steps / xp.maximum(x, self.hold_steps), 0.5)


@dataclass(frozen=True)
class Power(Schedule, name="power"):
    """`initial * max(x, 1) ** power`"""

    initial: NonNegative = _initial()
    power: float = option(-0.5, "The exponent, at most 0.")

    def __post_init__(self) -> None:
        if self.power > 0:
            refuse("learning_rate.power", self.power, "the rate would grow without end; use at most 0.")

    def curve(self, xp: Arithmetic, x: Number) -> Number:
        return self.initial * xp.power(xp.maximum(x, 1.0), self.power)
