"""What does a factory cost, beside the hand-written optimizer function that it replaces?"""

from __future__ import annotations

from typing import Any, Iterator

import tensorflow as tf

import ipu_optim
from benchmarks import by_hand, device, emitted, workloads
from benchmarks.timing import Effort, Table, race


def run(effort: Effort) -> Iterator[Table]:
    work = workloads.mlp(effort.smoke)
    yield _compare("no feature on", work, effort)
    yield _compare("loss scale, mean and global clip", work, effort, loss_scale=512.0, clip_norm=0.1)


def _compare(title: str, work: workloads.Training, effort: Effort, **options: Any) -> Table:
    count = work.count if options else None
    makers: dict[str, Any] = {
        workloads.OURS: lambda _: ipu_optim.adam(
            learning_rate=workloads.RATE, gradient_accumulation_count=count, **options
        ),
        "hand-written function": lambda weights: by_hand.optimizer_function(weights, work.count, **options),
        "hand-written, with GATE_NONE": lambda weights: by_hand.optimizer_function(
            weights, work.count, gate_gradients=tf.compat.v1.train.Optimizer.GATE_NONE, **options
        ),
    }
    table = race(
        f"A factory and a hand-written function in one pipeline: {title}",
        {
            name: lambda make=make: device.pipeline(work, lambda weights: {"optimizer_function": make(weights)})
            for name, make in makers.items()
        },
        effort._replace(rounds=effort.rounds if effort.smoke else 3 * effort.rounds),  # To tell 2% apart.
        initial=work.weights,
        updates=work.updates,
        examples=work.examples,
        notes=["Ops per micro-batch are those beyond the model's own gradients."],
    )
    for row in table.rows:
        costs = emitted.costs(makers[row["name"]], [weight.shape for weight in work.weights])
        row.update((key, costs[key]) for key in ("micro_batch_ops", "state_per_parameter"))
    return table
