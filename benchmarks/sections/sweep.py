"""What do the optimizer, precision, accumulation count, replicas and schedule do to the MLP's pipeline?"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, Iterator, Mapping

import ipu_optim
from benchmarks import device, workloads
from benchmarks.timing import Effort, Table, race


def run(effort: Effort) -> Iterator[Table]:
    work = workloads.mlp(effort.smoke, updates=2)

    def sweep(
        title: str,
        cases: Mapping[str, Mapping[str, Any]],
        tolerance: float | None = 0.02,
        work: workloads.Training = work,
    ) -> Table:
        chosen = list(cases.items())[: 2 if effort.smoke else None]
        return race(
            f"Sweep: {title}",
            {name: functools.partial(device.factory, **{"work": work, **case}) for name, case in chosen},
            effort._replace(rounds=max(effort.rounds // 2 + 1, 2)),
            initial=work.weights if tolerance else None,
            tolerance=tolerance or 0,
            updates=work.updates,
            examples=work.examples,
        )

    yield sweep("optimizer", {name: {"name": name} for name in ["adam", *ipu_optim.available()]}, tolerance=None)
    dynamic = {"loss_scale": {"initial": 1024}, "master_weights": True}
    precisions = {
        "float32": {},
        "float16, dynamic scale, master weights": {"dtype": "float16", "options": dynamic},
        "float16, fixed scale": {"dtype": "float16", "options": {"loss_scale": 1024}},
    }
    # A smaller model, since TensorFlow 2.6 multiplies float16 matrices very slowly on a CPU. A wide tolerance,
    # since a step of 0.001 is only a few of float16's.
    small = work if effort.smoke else workloads.training((128, 64, 32, 10), work.micro_batch, work.count, work.updates)
    yield sweep("precision, for an MLP 128-64-32-10", precisions, tolerance=0.3, work=small)
    splits = {
        f"{count} of {work.examples // count}": {"work": replace(work, count=count, micro_batch=work.examples // count)}
        for count in (16, 4, 64)
    }
    yield sweep("micro-batches, for one global batch", splits)
    replicas = {str(n): {"work": replace(work, count=work.count // n), "replicas": n} for n in (1, 2, 4)}
    yield sweep("replicas, for one global batch", replicas)
    yield sweep("pipeline schedule", {name: {"schedule": name} for name in ("Grouped", "Interleaved", "Sequential")})
