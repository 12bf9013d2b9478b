"""The named schedules. Each is a frozen record of options and a pure function of the step."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, Tuple

import msgspec
from typing_extensions import Annotated, Literal

from ipu_optim.schema import REQUIRED, NonNegative, Steps, option, refuse
from ipu_optim.spec.schedules.arithmetic import Arithmetic, Number
from ipu_optim.spec.schedules.base import Length, Schedule, Share

Invertible = Annotated[float, msgspec.Meta(ge=1e-30, le=1e30)]
Growth = Annotated[float, msgspec.Meta(ge=1, le=1000)]
_LEAST_GROWTH = 1.01
"""Growing periods are looked up in a table, which this keeps to under 2,000 entries."""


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
        return xp.item(self.values, xp.count_below(self.boundaries, x))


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
        passed = xp.count_below(self.boundaries, x)
        ends = xp.maximum(passed - 1, 0), xp.minimum(passed, len(self.boundaries) - 1)  # Equal outside the points.
        start, end = (xp.item(self.boundaries, index) for index in ends)
        first, last = (xp.item(self.values, index) for index in ends)
        progress = xp.progress(x - start, xp.maximum(end - start, 1.0))
        return last + (first - last) * (xp.half_cosine(progress) if self.shape == "cosine" else 1 - progress)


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
class CosineRestarts(Schedule, name="cosine_restarts"):
    """The `cosine` from `initial` to `final` over `period` steps, again and again"""

    initial: NonNegative = _initial()
    period: Length = option(REQUIRED, "The length of the first cosine.", epochs="period_epochs")
    final: NonNegative = option(0.0, "The rate that each cosine falls to.")
    period_growth: Growth = option(1.0, "Each cosine is this many times as long as the one before.")
    peak_decay: Share = option(1.0, "Each cosine is this many times as high above final as the one before.")

    def check(self) -> None:
        if 1 < self.period_growth < _LEAST_GROWTH:
            refuse("learning_rate.period_growth", self.period_growth, f"use 1, or at least {_LEAST_GROWTH}.")

    def curve(self, xp: Arithmetic, x: Number) -> Number:
        x = xp.maximum(x, 0.0)
        if self.period_growth == 1:
            restarts = xp.periods(x, self.period)
            start, length = restarts * self.period, self.period
        else:  # A logarithm would put some restarts one step off in float32.
            starts, steps_before = _growing_periods(self.period, self.period_growth)
            restarts = xp.count_below(steps_before, x)
            start = xp.item(starts, restarts)
            length = self.period + (self.period_growth - 1) * start
        height = (self.initial - self.final) * xp.power(self.peak_decay, restarts)
        return self.final + height * xp.half_cosine(xp.progress(x - start, length))


@functools.lru_cache(maxsize=16)
def _growing_periods(period: float, growth: float) -> tuple[list[float], list[int]]:
    """Return where each period starts, as far as steps are counted, and the last step before each restart."""
    starts = [0.0]
    while starts[-1] * growth + period < 2**32:
        starts.append(starts[-1] * growth + period)
    return starts, [math.ceil(round(start, 6)) - 1 for start in starts[1:]]


@dataclass(frozen=True)
class InverseTime(Schedule, name="inverse_time"):
    """`initial / (1 + decay_rate * x / decay_steps)`"""

    initial: NonNegative = _initial()
    decay_rate: NonNegative = option(REQUIRED, "What the denominator gains per decay_steps.")
    decay_steps: Length = _decay_steps()
    staircase: bool = option(False, "Round x / decay_steps down.")

    def curve(self, xp: Arithmetic, x: Number) -> Number:
        x = xp.maximum(x, 0.0)
        time = xp.periods(x, self.decay_steps) if self.staircase else x / self.decay_steps
        return self.initial / (1 + self.decay_rate * time)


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
