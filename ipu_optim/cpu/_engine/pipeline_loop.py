"""A pipeline as two nested loops, whose size does not depend on how often they run.

Weights do not change within an accumulation window, so running micro-batches one after another gives the
numbers of any schedule. Accumulators are loop values, which TensorFlow updates in place.
"""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from ipu_optim.cpu._engine import accumulation, collectors, watching
from ipu_optim.cpu._engine.micro_batch import MicroBatch, Plan

_IN_FLIGHT = 4
"""How many micro-batches may run at once. Small ops cannot fill the cores, and each holds its activations."""


def _alone(micro_batch: MicroBatch, inputs: Sequence[tf.Tensor]) -> Any:
    """Run one micro-batch, with no update. The program around it may read the outfeed."""
    results = micro_batch([*inputs, tf.constant(0)])
    if micro_batch.outfeed_specs:
        micro_batch.enqueue(results[2])
    return results


def run(plan: Plan, inputs: Sequence[tf.Tensor], repeat_count: Any) -> tf.Operation:
    micro_batch, watcher = MicroBatch(plan, [*inputs, tf.TensorSpec([], tf.int32)]), watching.current()
    if watcher:
        return watcher.run(lambda: _alone(micro_batch, inputs))
    specs = [micro_batch.gradient_specs, micro_batch.carried_specs]
    outputs = (
        collectors.Sums(micro_batch.outfeed_specs)
        if plan.accumulate_outfeed
        else collectors.Lists(micro_batch.outfeed_specs, 1 if plan.keeps_only_last_output else plan.count)
    )
    factors = collectors.Lists(micro_batch.factor_specs, plan.count)

    def accumulate(index: tf.Tensor, state: list[Any], kept: list[Any], collected: list[Any]) -> list[Any]:
        gradients, factored, outfed, carried = micro_batch([*inputs, index])
        totals = [accumulation.add(t, g, plan.method, index, plan.count) for t, g in zip(state[0], gradients)]
        for total, spec in zip(totals, specs[0]):
            total.set_shape(spec.shape)
        return [index + 1, [totals, carried], factors.add(kept, index, factored), outputs.add(collected, index, outfed)]

    def window() -> None:
        _, (sums, last), kept, collected = tf.while_loop(
            lambda index, *_: index < plan.count,
            accumulate,
            [0, tf.nest.map_structure(collectors.zeros, specs), factors.start(), outputs.start()],
            shape_invariants=[
                tf.TensorShape([]),
                tf.nest.map_structure(collectors.invariant, specs),
                factors.invariants,
                outputs.invariants,
            ],
            parallel_iterations=_IN_FLIGHT if micro_batch.may_overlap() else 1,
        )
        if collected:
            outputs.flush(collected, micro_batch.enqueue)
        micro_batch.update(tf.convert_to_tensor(plan.count), sums, factors.joined(kept), last)

    def repeat(index: tf.Tensor) -> list[tf.Tensor]:
        window()
        return [index + 1]

    return tf.group(tf.while_loop(lambda index: index < repeat_count, repeat, [0], parallel_iterations=1))
