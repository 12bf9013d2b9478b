"""How fast does a pipeline train, beside an accumulation loop on the host?"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, Iterator

import ipu_optim
from benchmarks import by_hand, device, peers, workloads
from benchmarks.timing import Effort, Table, race, with_setting
from ipu_optim.cpu._engine import products


def run(effort: Effort) -> Iterator[Table]:
    work = workloads.mlp(effort.smoke)
    ours = partial(device.factory, work)
    shortcuts = {
        f"{workloads.OURS}, with a product per micro-batch": partial(with_setting, products, "_MOST_MEMORY", 0, ours),
        device.APART: partial(device.with_small_tensors_apart, work),
    }
    builders: dict[str, Any] = {
        workloads.OURS: ours,
        f"{workloads.OURS}, in a Session, dequeuing every loss": lambda: device.factory(work, session=True),
        **(shortcuts if ipu_optim.backend() == "cpu" else {}),
        "hand-written loop": lambda: by_hand.training(work),
        **peers.builders("training", work, effort),
        "one whole batch": lambda: by_hand.training(replace(work, micro_batch=work.examples, count=1)),
    }
    yield race(
        f"Training an MLP with Adam: {work.count} micro-batches of {work.micro_batch}",
        builders,
        effort,
        initial=work.weights,
        updates=work.updates,
        examples=work.examples,
        notes=["TensorFlow's contestants read one `tf.data` dataset. optax and PyTorch index arrays in memory."],
    )
