"""How long does a new process take to make its first updates, once it has imported everything?"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Iterator, Mapping

import numpy as np

import ipu_optim
from benchmarks import by_hand, device, peers, workloads
from benchmarks.sections import keras_fit
from benchmarks.timing import Effort, Table, Unavailable, in_new_process, summary
from ipu_optim.benchmarking.timing import timed

_BY_HAND = "hand-written loop"
_UPDATES = 2
"""With one, a hand-written program would need no loop."""


def first_run(name: str, smoke: bool, variables: int = 0, replicas: int = 1) -> float | str:
    """Return the seconds that it took, or why it cannot run. The model is the MLP, or layers of 64."""
    widths = [64] * (3 if smoke else variables // 2 + 1)
    work = workloads.training(widths, 8, 4, _UPDATES, replicas) if variables else workloads.mlp(smoke, _UPDATES)
    ipu_optim.available(), ipu_optim.backend()  # These import the rest of the package.
    own = {
        workloads.OURS: partial(device.factory, work, replicas=replicas),
        device.APART: partial(device.with_small_tensors_apart, work),
        _BY_HAND: partial(by_hand.training, work),
    }
    build = own.get(name) or peers.builder(name, "training", work)
    try:
        return timed(lambda: build().run())[0]
    except Unavailable as reason:
        return str(reason)


def first_fit(replicas: int, smoke: bool) -> float | str:
    """The same for a pipelined Keras model of 10 variables, with a metric."""
    work = workloads.training([64] * (3 if smoke else 6), 8, 4, _UPDATES, replicas)
    ipu_optim.available(), ipu_optim.backend()
    try:
        build = partial(keras_fit.on_the_device, work, stages=True, factory=True, replicas=replicas)
        return timed(lambda: build(metrics=["accuracy"]).run())[0]
    except Unavailable as reason:
        return str(reason)


def run(effort: Effort) -> Iterator[Table]:
    names = [workloads.OURS, _BY_HAND, *["Keras 3"] * effort.peers]
    yield _compare("the MLP", {name: {"name": name} for name in names}, effort)
    names += [device.APART] * (ipu_optim.backend() == "cpu")
    yield _compare("200 variables", {name: {"name": name, "variables": 200} for name in names}, effort)
    cases = {f"{count} replicas": {"name": workloads.OURS, "variables": 10, "replicas": count} for count in (2, 32)}
    yield _compare("10 variables", cases, effort)
    cases = {f"{count} replicas": {"replicas": count} for count in (2, 16)}
    yield _compare("a Keras model with a metric", cases, effort, first_fit)


def _compare(
    title: str, cases: Mapping[str, Mapping[str, Any]], effort: Effort, measure: Callable[..., Any] = first_run
) -> Table:
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    notes = [f"Each time is from a new process, and covers building, tracing, compiling and {_UPDATES} updates."]
    for _ in range(1 if effort.smoke else max(effort.rounds // 3, 2)):
        for name in list(seconds):
            result = in_new_process(measure, smoke=effort.smoke, **cases[name])
            if isinstance(result, str):
                notes.append(f"Left out: {name}, since {result}.")
                del seconds[name]
            else:
                seconds[name].append(result)
    times = [np.array(each) for each in seconds.values()]
    rows = [{"name": name, **summary(each, times[0])} for name, each in zip(seconds, times)]
    return Table(f"Time to the first update, after imports: {title}", notes, rows)
