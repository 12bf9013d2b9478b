"""When each IPU works on which micro-batch, if time followed FLOPs."""

from __future__ import annotations

import collections
from typing import NamedTuple

from ipu_optim.planning.results import Plan


class Slot(NamedTuple):
    ipu: int
    micro_batch: int
    is_backward: bool
    start: int
    length: int


def of(plan: Plan, count: int) -> list[Slot]:
    """A micro-batch moves on by one phase in each step, and a step lasts until its busiest IPU is done."""
    phases = [(stage.ipu, False, stage.forward_flops) for stage in plan.stages]
    phases += [(stage.ipu, True, stage.backward_flops) for stage in reversed(plan.stages) if plan.training]
    gap = {"Grouped": 1, "Interleaved": 2 if plan.training else 1, "Sequential": len(phases)}[plan.schedule]
    slots, start = [], 0
    for step in range((count - 1) * gap + len(phases)):
        busy: dict[int, int] = collections.Counter()
        for number, (ipu, is_backward, length) in enumerate(phases):
            micro_batch, rest = divmod(step - number, gap)
            if not rest and 0 <= micro_batch < count:
                slots.append(Slot(ipu, micro_batch, is_backward, start + busy[ipu], length))
                busy[ipu] += length
        start += max(busy.values(), default=0)
    return slots
