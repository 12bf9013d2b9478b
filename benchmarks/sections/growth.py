"""How do tracing, the graph, time and memory grow with the size of the work?"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import tensorflow as tf

from benchmarks import device, workloads
from benchmarks.timing import Effort, Table, Unavailable, in_new_process, summary
from ipu_optim.benchmarking.timing import timed

_BASE = {"layers": 4, "width": 256, "count": 4, "updates": 2, "replicas": 1}
_CASES = {
    "base": {},
    "10 times the micro-batches": {"count": 40},
    "10 times the repeats": {"updates": 20},
    "10 times the tensors": {"layers": 40, "width": 81},
    "10 times the parameters": {"width": 810},
    "16 times the replicas": {"replicas": 16},  # IPUs come in powers of two.
}


def _resident_mb(field: str) -> float:
    status = Path("/proc/self/status")
    return int(re.findall(rf"{field}:\s*(\d+)", status.read_text())[0]) / 1024 if status.exists() else float("nan")


def measure(layers: int, width: int, count: int, updates: int, replicas: int, rounds: int) -> dict[str, Any] | str:
    """Return one case's figures, or why it cannot run."""
    try:
        device.factory(workloads.training((2, 2, 2), 1, 4, 1)).run()  # TensorFlow's own start is not growth.
        work = workloads.training([width] * (layers + 1), 8, count, updates, replicas)
        before = _resident_mb("VmRSS")
        contestant = device.factory(work, replicas=replicas)
    except Unavailable as reason:
        return str(reason)

    @tf.function(autograph=False)
    def whole() -> None:
        contestant.run()

    tracing, program = timed(whole.get_concrete_function)
    first, *seconds = (timed(program)[0] for _ in range(rounds + 1))
    peak, graph = _resident_mb("VmHWM") - before, program.graph.as_graph_def()
    return {
        "seconds": [each / updates for each in seconds],
        "trace_s": tracing,
        "compile_s": tracing + max(first - float(np.median(seconds)), 0.0),
        "graph_nodes": len(graph.node) + sum(len(function.node_def) for function in graph.library.function),
        "peak_mb": None if np.isnan(peak) else peak,
    }


def run(effort: Effort) -> Iterator[Table]:
    rows, base = [], None
    notes = [
        "The base is 4 layers of 256 (8 tensors, 263,168 parameters), with 4 micro-batches of 8, 2 repeats and Adam. "
        "Each row has a process of its own. Memory is the host's, beyond what it held before the model was built."
    ]
    for name, changes in list(_CASES.items())[: 2 if effort.smoke else None]:
        result = in_new_process(measure, **{**_BASE, **changes}, rounds=effort.rounds)
        if isinstance(result, str):
            notes.append(f"Left out: {name}, since {result}.")
            continue
        seconds = np.array(result.pop("seconds"))
        base = seconds if base is None else base
        rows.append({"name": name, **summary(seconds, base), **result})
    yield Table("Growth", notes, rows)
