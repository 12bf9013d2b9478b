"""What a change of options would save, in numbers."""

from __future__ import annotations

from typing import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from ipu_optim.device.memory import RemoteMemory
from ipu_optim.device.pipelines import Pipeline
from ipu_optim.planning.inventory import Weight, size_of
from ipu_optim.planning.results import Plan
from ipu_optim.planning.units import short
from ipu_optim.state.names import MASTER

_GOOD_RAMP = 0.9


def for_plan(
    plan: Plan,
    pipeline: Pipeline,
    weights: Mapping[int, Sequence[Weight]],
    can_split: bool,
    offloaded: Mapping[str, int],
    remote: RemoteMemory,
) -> list[str]:
    return [
        *_for_memory(plan, weights, offloaded, remote),
        *_for_stash(plan),
        *_for_count(plan, pipeline),
        *(_for_split(plan) if can_split else ()),
    ]


def _for_memory(
    plan: Plan, weights: Mapping[int, Sequence[Weight]], offloaded: Mapping[str, int], remote: RemoteMemory
) -> Iterator[str]:
    def saving(of_weight: Callable[[Weight], int]) -> str | None:
        most, ipu = max((sum(map(of_weight, own)), ipu) for ipu, own in weights.items())
        return f"{short(most, 'B')} on IPU {ipu}" if most else None

    def halved(value: object) -> int:
        return size_of(value) // 2 if getattr(value, "dtype", None) == tf.float32 else 0

    accumulators = saving(lambda weight: halved(weight.accumulator))
    if accumulators and "accumulators" in plan.on_chip:
        yield f"Accumulating in float16, as a factory's gradient_dtype='float16' does, saves {accumulators}."
    state = saving(lambda weight: sum(halved(piece) for piece in weight.state if piece.name != MASTER))
    if state:
        where = state if "state" in plan.on_chip else f"{state.replace(' on ', ' of remote memory and traffic for ')}"
        yield f"State in float16, as a factory's state_dtype keeps it, saves up to {where}."
    copies = saving(lambda weight: sum(size_of(piece) for piece in weight.state if piece.name == MASTER))
    if copies and "state" in plan.on_chip:
        yield f"Stochastic rounding with master_weights=False, in place of float32 copies, saves {copies}."
    freed = saving(lambda weight: weight.held(offloaded) - weight.held({"state": remote.smallest, **offloaded}))
    if freed and remote.available:
        yield f"Leaving offload_weight_update_variables at its default saves {freed}."
    elif freed:
        yield f"Offloading state, which needs IPUConfig.device_connection.enable_remote_buffers, saves {freed}."


def _for_stash(plan: Plan) -> Iterator[str]:
    ipu = max(plan.ipus, key=lambda each: each.stash_bytes - each.stash_bytes_with_recomputation)
    if not plan.recomputation and ipu.stash_bytes > ipu.stash_bytes_with_recomputation:
        again = sum(stage.forward_flops for stage in plan.stages if stage.ipu == ipu.ipu and stage.stash_depth)
        yield (
            f"Recomputation, with IPUConfig.allow_recompute, cuts the stash of IPU {ipu.ipu} from "
            f"{short(ipu.stash_bytes, 'B')} to {short(ipu.stash_bytes_with_recomputation, 'B')}, and adds "
            f"{again / (ipu.flops or 1):.0%} to its FLOPs."
        )


def _for_count(plan: Plan, pipeline: Pipeline) -> Iterator[str]:
    if plan.count and plan.schedule != "Sequential" and pipeline.ramp(plan.count) < _GOOD_RAMP:
        count = plan.count
        while pipeline.ramp(count) < _GOOD_RAMP:
            count = pipeline.nearest_count(count + 1)
        yield (
            f"A count of {count} in place of {plan.count} lifts the ramp from {pipeline.ramp(plan.count):.0%} to "
            f"{pipeline.ramp(count):.0%}, with no more memory{', for a larger batch' if plan.training else ''}."
        )


def _for_split(plan: Plan) -> Iterator[str]:
    slowest = max(stage.flops for stage in plan.stages)
    if plan.split is None:
        yield f"No cut of the layers into {len(plan.stages)} stages keeps weights and stash within an IPU's memory."
    elif plan.split.slowest_flops != slowest:
        why = "" if plan.split.slowest_flops < slowest else ", and stays within the memory"
        yield (
            f"The stage assignment {plan.split.assignment} takes the slowest stage from {short(slowest, 'FLOP')} to "
            f"{short(plan.split.slowest_flops, 'FLOP')}{why}."
        )
