"""Times, how far they spread, and when there are enough of them."""

from __future__ import annotations

import time
from typing import Any, Callable, NamedTuple, Sequence, TypeVar

import numpy as np

_T = TypeVar("_T")

STEADY = 0.03
"""The spread at which a measurement ends."""
_BLOCKS, _FEWEST_RUNS, _SHORTEST_SECONDS = 8, 3, 2.0
_WARM_UP = 0.25
"""The share of the time that is not counted. It empties the buffers that were filled while the program compiled."""


def timed(function: Callable[[], _T]) -> tuple[float, _T]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def spread(seconds: Sequence[float] | np.ndarray) -> float:
    """Return the interquartile range over the median."""
    low, median, high = np.percentile(seconds, [25, 50, 75])
    return float((high - low) / median)


class Pace(NamedTuple):
    first_seconds: float
    """The first run, which compiles."""
    seconds: float
    """The mean of a run after the warm-up."""
    blocks: list[float]
    """The same mean for each of a few consecutive parts of that time."""

    @property
    def is_steady(self) -> bool:
        """A rare stall moves the mean, and not the quartiles."""
        is_typical = abs(self.seconds / float(np.median(self.blocks)) - 1) <= STEADY
        return len(self.blocks) == _BLOCKS and is_typical and spread(self.blocks) <= STEADY


class Stopwatch:
    """Times runs that follow each other, with whatever lies between them. It starts when it is made.

    The blocks grow as it goes on, so that noise and bursts even out.
    """

    def __init__(self, most_seconds: float, clock: Callable[[], float] = time.perf_counter) -> None:
        self._most_seconds, self._clock = most_seconds, clock
        self._times = [clock()]
        self._next_look = min(_SHORTEST_SECONDS, most_seconds)

    def lap(self) -> Pace | None:
        """Note the end of a run. Returns the result once the runs are steady, or the time is up."""
        self._times.append(self._clock())
        ends = self._times[1:] if self._times[-1] - self._times[1] >= self._next_look else []
        if len(ends) < 2 + _FEWEST_RUNS:
            return None
        elapsed = ends[-1] - ends[0]
        warm = min(int(np.searchsorted(ends, ends[0] + _WARM_UP * elapsed)), len(ends) - 1 - _FEWEST_RUNS)
        runs = np.diff(ends[warm:])
        blocks = [float(block.mean()) for block in np.array_split(runs, min(_BLOCKS, len(runs)))]
        pace = Pace(ends[0] - self._times[0], float(runs.mean()), blocks)
        self._next_look = min(1.25 * elapsed, self._most_seconds)
        return pace if pace.is_steady or elapsed >= self._most_seconds else None


def pace_of(run: Callable[[], Any], most_seconds: float) -> Pace:
    watch, pace = Stopwatch(most_seconds), None
    while pace is None:
        run()
        pace = watch.lap()
    return pace
