"""From a traced micro-batch to a plan."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping, Sequence

import tensorflow as tf

from ipu_optim.cpu import hooks
from ipu_optim.cpu.hooks import Traced
from ipu_optim.device.pipelines import Pipeline
from ipu_optim.device.replication import replica_count
from ipu_optim.planning import advice, splitting, timeline
from ipu_optim.planning.inventory import Inventory, Layer, Part, size_of
from ipu_optim.planning.results import Costs, Ipu, Plan, Split, Stage


def plan_of(traced: Traced, layers: Sequence[Layer], ipu_memory: int) -> Plan:
    """Call this inside the micro-batch's graph. `layers` are those of a Keras model, if it is one."""
    configuration, inventory = hooks.configuration(), Inventory(traced)
    devices = [stage.ipu for stage in traced.stages]
    pipeline = Pipeline(
        traced.plan.schedule, devices, bool(traced.result), bool(configuration and configuration.io_tiles)
    )
    remote, highest = hooks.remote_memory(), max(0, *tf.nest.flatten(list(traced.plan.devices)))
    replicas = replica_count(configuration.ipus[0] if configuration else 1, highest)
    offloaded = traced.plan.offloading.smallest_offloaded(remote, replicas)
    parts = inventory.parts([stage.ops for stage in traced.stages])
    staged = [_stage(part, stage, pipeline, offloaded) for part, stage in zip(parts, traced.stages)]
    ipus = [_ipu(ipu, [stage for stage in staged if stage.ipu == ipu], ipu_memory) for ipu in sorted(set(devices))]
    count = None if tf.is_tensor(traced.plan.count) else traced.plan.count
    most = max(ipu.flops for ipu in ipus)
    balance = sum(ipu.flops for ipu in ipus) / len(ipus) / most if most else 1.0
    slots = timeline.of(staged, pipeline.schedule, pipeline.training, count) if count else None
    plan = Plan(
        stages=staged,
        ipus=ipus,
        schedule=pipeline.schedule,
        training=pipeline.training,
        count=count,
        recomputation=configuration.recomputes if configuration else None,
        on_chip=sorted({"weights", "accumulators", "state", "stash"} - offloaded.keys()),
        ipu_memory=ipu_memory,
        balance=balance,
        ramp=pipeline.ramp(count) if count else None,
        utilisation_bound=timeline.utilisation(slots) if slots else None,
        advice=[],
        problems=[*_refusals(pipeline, count), *inventory.gaps],
    )
    can_split = layers and len(ipus) == len(staged)
    if can_split:
        plan = dataclasses.replace(
            plan, split=_split(inventory.parts([layer.ops for layer in layers]), layers, plan, pipeline, offloaded)
        )
    weights = {ipu.ipu: [w for part, s in zip(parts, staged) if s.ipu == ipu.ipu for w in part.weights] for ipu in ipus}
    advised = advice.for_plan(plan, pipeline, weights, bool(can_split), offloaded, remote)
    return dataclasses.replace(plan, advice=advised)


def _stage(part: Part, stage: hooks.Stage, pipeline: Pipeline, offloaded: Mapping[str, int]) -> Stage:
    depth, is_last = pipeline.stash_depth(stage.number), stage.number == len(pipeline.devices) - 1
    kept = sum(part.kept.values())
    return Stage(
        parameters=sum(w.variable.shape.num_elements() for w in part.weights if w.variable.trainable),
        forward_flops=part.forward_flops,
        backward_flops=part.backward_flops,
        weight_bytes=sum(size_of(w.variable) for w in part.weights),
        accumulator_bytes=sum(size_of(w.accumulator) for w in part.weights),
        state_bytes=sum(size_of(piece) for w in part.weights for piece in w.state),
        on_chip_bytes=sum(w.held(offloaded) for w in part.weights),
        stash_bytes=depth * kept,
        stash_bytes_with_recomputation=depth * (sum(map(size_of, stage.inputs)) + part.not_recomputed),
        ipu=stage.ipu,
        output_bytes=0 if is_last else sum(map(size_of, stage.outputs)),
        stash_depth=depth,
    )


def _ipu(number: int, own: Sequence[Stage], ipu_memory: int) -> Ipu:
    sums: dict[str, Any] = {each.name: sum(getattr(s, each.name) for s in own) for each in dataclasses.fields(Costs)}
    is_one = number != hooks.ALL_DEVICES
    return Ipu(**sums, ipu=number, cannot_fit=is_one and sums["on_chip_bytes"] > ipu_memory)


def _refusals(pipeline: Pipeline, count: int | None) -> list[str]:
    found = [*hooks.refusals(tf.compat.v1.get_default_graph()), count and pipeline.count_problem(count)]
    return [f"An IPU would refuse this. {message}" for message in found if message]


def _split(
    parts: Sequence[Part], layers: Sequence[Layer], plan: Plan, pipeline: Pipeline, offloaded: Mapping[str, int]
) -> Split | None:
    """Layers that share a weight stay together, and so do those that add a loss and the end of the model."""
    ends = [len(parts) - 1 if layer.adds_loss else part.last_sharer for part, layer in zip(parts, layers)]
    no_cut_before = {cut for start, end in enumerate(ends) for cut in range(start + 1, end + 1)}
    held = [sum(weight.held(offloaded) for weight in part.weights) for part in parts]

    def fits(stage: int, start: int, stop: int) -> bool:
        if plan.recomputation:
            waiting = parts[start].incoming + sum(part.not_recomputed for part in parts[start:stop])
        else:
            waiting = sum({key: size for part in parts[start:stop] for key, size in part.kept.items()}.values())
        stash = pipeline.stash_depth(stage) * waiting if "stash" in plan.on_chip else 0
        return sum(held[start:stop]) + stash <= plan.ipu_memory

    flops = [part.forward_flops + part.backward_flops for part in parts]
    found = splitting.best_split(flops, len(plan.stages), no_cut_before, fits)
    return Split(found[1], [layer.name for layer in layers], found[0]) if found else None
