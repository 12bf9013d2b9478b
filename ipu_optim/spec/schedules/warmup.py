"""A ramp in front of any rate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Optional

from typing_extensions import Literal

from ipu_optim.schema import REQUIRED, Count, NonNegative, Positive, Settings, Steps, option, refuse
from ipu_optim.spec.schedules.arithmetic import Arithmetic, Number
from ipu_optim.spec.schedules.base import Share


@dataclass(frozen=True)
class Warmup(Settings):
    """`initial + (target - initial) * (step / steps) ** power`, up to and including step `steps`"""

    steps: NonNegative = option(
        REQUIRED,
        "The length of the ramp; or give epochs, or a fraction of total_steps.",
        epochs="epochs",
        fraction="fraction",
    )
    mode: Literal["shift", "join", "multiply"] = option(
        "shift",
        "shift: the schedule starts at its step 0 when the ramp ends. join: the schedule runs from the "
        "start, and the ramp meets it. multiply: the schedule runs from the start, and the ramp scales it.",
    )
    initial: NonNegative = option(0.0, "The rate at step 0.")
    power: Positive = option(1.0, "1 is a straight line.")
    target: Optional[NonNegative] = option(None, "The rate at the ramp's end, if not the schedule's.")
    min_step: Steps = option(0, "Earlier steps get this step's rate.")
    minimum: NonNegative = option(0.0, "A floor under the ramp.")
    initial_share: Share = option(0.0, "In place of initial: the rate at step 0 as a share of the target.")
    interval: Count = option(1, "The ramp rises only every so many steps.", epochs="interval_epochs")

    def __post_init__(self) -> None:
        if 0 < self.steps < 1:
            refuse("warmup.steps", self.steps, "give a number of steps, not a share of the run, or use fraction.")
        if self.initial and self.initial_share:
            refuse("warmup.initial_share", self.initial_share, "initial is set too; keep one of them.")

    def rate(self, xp: Arithmetic, step: Number, schedule: Callable[[Number], Number]) -> Number:
        if self.steps == 0:
            return schedule(step)
        if self.mode == "shift":
            target = after = schedule(xp.maximum(step - self.steps, 0.0))
        elif self.mode == "join":
            target = after = schedule(xp.maximum(step, self.steps))
        else:
            target = after = schedule(step)
        if self.target is not None:
            target = self.target
        step = xp.held(step, self.interval)
        share = xp.power(xp.progress(xp.maximum(step, self.min_step), self.steps), self.power)
        initial = self.initial_share * target if self.initial_share else self.initial
        ramp = xp.maximum(initial + (target - initial) * share, self.minimum)
        return xp.where(step <= self.steps, ramp, after)
