"""How fast does a pipeline train, beside an accumulation loop on the host?"""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator

from benchmarks import by_hand, device, peers, workloads
from benchmarks.timing import Effort, Table, race


def run(effort: Effort) -> Iterator[Table]:
    work = workloads.mlp(effort.smoke)
    builders = {
        workloads.OURS: lambda: device.factory(work),
        "hand-written loop": lambda: by_hand.training(work),
        **peers.builders("training", work, effort),
        "one whole batch": lambda: by_hand.training(replace(work, micro_batch=work.examples, count=1)),
    }
    yield race(
        f"Training an MLP with Adam: {work.count} micro-batches of {work.micro_batch}",
        builders,
        effort,
        initial=work.weights,
        tolerance=0.1,  # The libraries add epsilon in different places, which moves the weights of tiny gradients.
        updates=work.updates,
        examples=work.examples,
        notes=["TensorFlow's contestants read one `tf.data` dataset. optax and PyTorch index arrays in memory."],
    )
