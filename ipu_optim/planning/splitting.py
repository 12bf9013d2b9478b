"""The best way to cut a sequence of layers into stages."""

from __future__ import annotations

import functools
import itertools
from typing import Callable, Collection, Sequence


def best_split(
    flops: Sequence[int], stages: int, no_cut_before: Collection[int], fits: Callable[[int, int, int], bool]
) -> tuple[int, list[int]] | None:
    """Return the least FLOPs that the slowest stage can have, and each layer's stage. None if nothing is allowed.

    Each stage takes a run of at least one layer, and `fits(stage, start, stop)` must hold for it.
    """
    total = [0, *itertools.accumulate(flops)]
    cuts = [cut for cut in range(1, len(flops)) if cut not in no_cut_before]

    @functools.lru_cache(maxsize=None)
    def best(stage: int, start: int) -> tuple[int, tuple[int, ...]] | None:
        """For the layers from `start` on: the slowest stage, and where each stage stops."""
        if stage == stages - 1:
            return (total[-1] - total[start], (len(flops),)) if fits(stage, start, len(flops)) else None
        found = None
        for stop in (cut for cut in cuts if cut > start):
            own = total[stop] - total[start]
            if found and own >= found[0]:
                break
            rest = best(stage + 1, stop)
            if rest and (not found or max(own, rest[0]) < found[0]) and fits(stage, start, stop):
                found = max(own, rest[0]), (stop, *rest[1])
        return found

    result = best(0, 0)
    if result is None:
        return None
    slowest, stops = result
    return slowest, [stage for stage, (start, stop) in enumerate(zip((0, *stops), stops)) for _ in range(start, stop)]
