"""How long does a new process take to make its first update, once it has imported everything?"""

from __future__ import annotations

from typing import Iterator

import numpy as np

import ipu_optim
from benchmarks import device, peers, workloads
from benchmarks.timing import Effort, Table, Unavailable, in_new_process, summary, timed


def first_update(name: str, smoke: bool) -> float | str:
    """Return the seconds that it took, or why it cannot run."""
    work = workloads.mlp(smoke, updates=1)
    ipu_optim.available(), ipu_optim.backend()  # These import the rest of the package.
    build = (lambda: device.factory(work)) if name == workloads.OURS else peers.builder(name, "training", work)
    try:
        return timed(lambda: build().run())[0]
    except Unavailable as reason:
        return str(reason)


def run(effort: Effort) -> Iterator[Table]:
    seconds: dict[str, list[float]] = {name: [] for name in [workloads.OURS, *["Keras 3"] * effort.peers]}
    notes = ["Each time is from a new process, and covers building the model, tracing, compiling and one update."]
    for _ in range(1 if effort.smoke else max(effort.rounds // 3, 2)):
        for name in list(seconds):
            result = in_new_process(first_update, name=name, smoke=effort.smoke)
            if isinstance(result, str):
                notes.append(f"Left out: {name}, since {result}.")
                del seconds[name]
            else:
                seconds[name].append(result)
    times = [np.array(each) for each in seconds.values()]
    rows = [{"name": name, **summary(each, times[0])} for name, each in zip(seconds, times)]
    yield Table("Time to the MLP's first update, after imports", notes, rows)
