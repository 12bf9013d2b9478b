"""A ramp in front of any rate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Optional

from typing_extensions import Literal

from ipu_optim.schema import REQUIRED, NonNegative, Positive, Settings, Steps, option, refuse
from ipu_optim.spec.schedules.arithmetic import Arithmetic, Number


@dataclass(frozen=True)
class Warmup(Settings):
    """`initial + (target - initial) * (step / steps) ** power`, up to and including step `steps`"""

    steps: NonNegative = option(REQUIRED, "The length of the ramp; or give epochs.", epochs="epochs")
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

    def __post_init__(self) -> None:
        if 0 < self.steps < 1:
            refuse("warmup.steps", self.steps, "give a number of steps, not a share of the run.")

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
        share = xp.power(xp.progress(xp.maximum(step, self.min_step), self.steps), self.power)
        ramp = xp.maximum(self.initial + (target - self.initial) * share, self.minimum)
        return xp.where(step <= self.steps, ramp, after)
