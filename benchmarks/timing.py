"""Racing contestants against each other, and running one in a process of its own."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple, Sequence
from unittest import mock

import numpy as np

from ipu_optim import backend
from ipu_optim.benchmarking import processes
from ipu_optim.benchmarking.timing import spread, timed

_TURN_SECONDS = 0.12


class Effort(NamedTuple):
    rounds: int
    peers: bool
    smoke: bool


class Contestant(NamedTuple):
    run: Callable[[], Any]
    """Does the work once, and returns when it is done."""
    weights: Callable[[], Sequence[Any]] | None
    """None for a yardstick that does other work."""
    ipus: int = 0
    take_device: Callable[[], None] = lambda: None


class Table(NamedTuple):
    title: str
    notes: list[str]
    rows: list[dict[str, Any]]


class Unavailable(Exception):
    """A contestant cannot run on this machine."""


class Disagreement(Exception):
    """Contestants did different work, so their times cannot be compared."""


def race(
    title: str,
    builders: Mapping[str, Callable[[], Contestant]],
    effort: Effort,
    *,
    initial: Sequence[np.ndarray] | None,
    tolerance: float = 0.02,
    updates: int = 1,
    examples: int | None = None,
    notes: Sequence[str] = (),
) -> Table:
    """Time contestants in turns, so that a change in the machine's load falls on all alike.

    Args:
        builders: The first that is available is the one that ratios refer to.
        initial: The weights that all start from, or None if they are meant to end differently.
        tolerance: How far apart the weights may be after one run, as a share of the distance that they moved.
        updates: How many updates one run makes.
        examples: How many examples one update takes.
    """
    rows: dict[str, dict[str, Any]] = {}
    contestants, notes, right = {}, list(notes), None
    for name, build in builders.items():
        try:
            building, contestant = timed(build)
        except Unavailable as reason:
            notes.append(f"Left out: {name}, since {reason}.")
            continue
        contestants[name], rows[name] = contestant, {"name": name, "compile_s": building + timed(contestant.run)[0]}
        if initial is not None and contestant.weights:
            weights = _flat(contestant.weights())
            right = weights if right is None else right
            difference = float(np.linalg.norm(weights - right) / np.linalg.norm(right - _flat(initial)))
            if not difference <= tolerance:
                raise Disagreement(f"{title}: the weights of {name} differ from the first's by {difference:.1%}.")
            rows[name]["difference"] = difference
    seconds = _take_turns(contestants, effort)
    for name, row in rows.items():
        each = np.array(seconds[name]) / updates
        row.update(summary(each, np.array(next(iter(seconds.values()))) / updates))
        row["compile_s"] = max(row["compile_s"] - float(np.median(seconds[name])), 0.0)
        if examples:
            row["examples_per_s"] = examples / float(np.median(each))
    return Table(title, notes, list(rows.values()))


def with_setting(module: Any, name: str, value: Any, build: Callable[[], Contestant]) -> Contestant:
    """Return a contestant that is traced with one of the package's constants changed, to show what a shortcut gains."""
    contestant = build()
    return contestant._replace(run=mock.patch.object(module, name, value)(lambda: contestant.run()))


def summary(seconds: np.ndarray, baseline: np.ndarray) -> dict[str, Any]:
    """Describe one contestant's times. Its ratio is the median of those within each round."""
    return {
        "median_ms": 1e3 * float(np.median(seconds)),
        "spread": spread(seconds),
        "ratio": float(np.median(seconds / baseline)),
        "samples_ms": (1e3 * seconds).tolist(),
    }


def _flat(weights: Sequence[Any]) -> np.ndarray:
    arrays = (weight.numpy() if hasattr(weight, "numpy") else weight for weight in weights)
    return np.concatenate([np.ravel(np.asarray(x, np.float32)) for x in arrays])


def _take_turns(contestants: Mapping[str, Contestant], effort: Effort) -> dict[str, list[float]]:
    names = list(contestants)
    turns = [name for i in range(effort.rounds) for name in (names[::-1] if i % 2 else names)]
    if backend() != "cpu" and len({contestant.ipus for contestant in contestants.values()} - {0}) > 1:
        turns.sort(key=names.index)  # Attaching other IPUs discards every compiled program.
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for name in turns:
        contestant = contestants[name]
        contestant.take_device()
        # This run is not counted: it loads the program onto the device, or warms the caches.
        runs = math.ceil((0 if effort.smoke else _TURN_SECONDS) / timed(contestant.run)[0]) or 1
        seconds[name].append(float(np.median([timed(contestant.run)[0] for _ in range(runs)])))
    return seconds


def in_new_process(function: Callable[..., Any], **arguments: Any) -> Any:
    """Call a module's function in a new Python. Its arguments and result must suit JSON."""
    from ipu_optim import ipu

    ipu.config.reset_ipu_configuration()  # Only one process can hold an IPU.
    name, root = f"{function.__module__}:{function.__name__}", str(Path(__file__).parents[1])
    path = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    outcome = processes.call(name, arguments, environment={"PYTHONPATH": path})
    if outcome.failure:
        raise RuntimeError(f"{name}({arguments}) failed:\n{outcome.output[-3000:]}")
    return outcome.result
