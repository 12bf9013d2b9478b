"""What a plan holds. FLOPs are those of one micro-batch, and count a multiply-add as 2."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Costs:
    parameters: int
    forward_flops: int
    backward_flops: int
    weight_bytes: int
    accumulator_bytes: int
    state_bytes: int
    on_chip_bytes: int
    """Those of the three kinds above that the pipeline's options keep on the IPU."""
    stash_bytes: int
    """The activations that wait for the backward pass, before the compiler fuses any."""
    stash_bytes_with_recomputation: int

    @property
    def flops(self) -> int:
        return self.forward_flops + self.backward_flops


@dataclass(frozen=True)
class Stage(Costs):
    ipu: int
    output_bytes: int
    """What it passes to the next stage, for each micro-batch."""
    stash_depth: int


@dataclass(frozen=True)
class Ipu(Costs):
    ipu: int
    cannot_fit: bool
    """Whether `on_chip_bytes` alone are too many. False promises nothing: code and temporaries are not known."""


@dataclass(frozen=True)
class Split:
    """The best stages for a Keras model's layer calls, in the order of `get_pipeline_stage_assignment()`."""

    assignment: list[int]
    layers: list[str]
    slowest_flops: int


@dataclass(frozen=True)
class Loss:
    """The shares of the nonzero gradient values that a scale rounds to zero."""

    scale: float
    of_weights: float
    of_activations: float


@dataclass(frozen=True)
class Window:
    """Powers of two by which the last stage's loss can be multiplied, for the weights as they are now."""

    floor: float
    floor_tensor: str
    """It loses the most values just below the floor."""
    ceiling: float
    ceiling_tensor: str
    accumulated_ceiling: float | None
    """If gradients are summed in float16: the scale at which no window of such micro-batches can overflow."""
    underflow: list[Loss]
    micro_batches: int


@dataclass(frozen=True)
class Plan:
    stages: list[Stage]
    ipus: list[Ipu]
    schedule: str
    training: bool
    count: int | None
    """Micro-batches per update. None if it is only known at run time."""
    recomputation: bool | None
    """None if the program configures the system after it builds the pipeline."""
    on_chip: list[str]
    """Which of `weights`, `accumulators`, `state` and `stash` are not offloaded."""
    ipu_memory: int
    balance: float
    """The mean FLOPs of an IPU over the most."""
    ramp: float | None
    """The share of a window's steps that an IPU would need if the pipeline were always full."""
    utilisation_bound: float | None
    """The share of the time in which the IPUs work, if each step lasts as long as its busiest IPU's FLOPs."""
    advice: list[str]
    problems: list[str]
    """What an IPU would refuse, and where the counts are incomplete."""
    split: Split | None = None
    loss_scale: Window | None = None

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
