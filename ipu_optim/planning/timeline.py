"""When each IPU works on which micro-batch, if time followed FLOPs."""

from __future__ import annotations

import collections
from typing import NamedTuple, Sequence

from ipu_optim.planning.results import Stage


class Slot(NamedTuple):
    ipu: int
    micro_batch: int
    is_backward: bool
    start: int
    length: int


def of(stages: Sequence[Stage], schedule: str, training: bool, count: int) -> list[Slot]:
    """A micro-batch moves on by one phase in each step, and a step lasts until its busiest IPU is done."""
    phases = [(stage.ipu, False, stage.forward_flops) for stage in stages]
    phases += [(stage.ipu, True, stage.backward_flops) for stage in reversed(stages) if training]
    gap = {"Grouped": 1, "Interleaved": 2 if training else 1, "Sequential": len(phases)}[schedule]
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


def utilisation(slots: Sequence[Slot]) -> float:
    available = len({slot.ipu for slot in slots}) * max(slot.start + slot.length for slot in slots)
    return sum(slot.length for slot in slots) / available if available else 1.0
