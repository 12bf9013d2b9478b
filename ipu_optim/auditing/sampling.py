"""Letting a few weights stand for those of a large model, whose layers repeat."""

from __future__ import annotations

import itertools
import re
from typing import Any, Mapping

import numpy as np
import regex

from ipu_optim.auditing.probe import MANY_WEIGHTS, Probe, Trial

_STEPS = (0, 2**10, 2**20)
_TRIALS = (((1e-9, 1e-9), 0), ((1e-3, 1e-3), 1), ((1e3, 1e3), 1), ((1e7, 1e-2), 0))
"""The sizes of two gradients, and of the weights. Under Adam, only a change of size shows a limit."""


def stand_ins(probe: Probe) -> list[int] | None:
    """Return, for each weight, the first whose name differs only in its numbers. All of those must take equal steps.

    There is no result for a model that is small, or whose optimizer tells such weights apart.
    """
    firsts: dict[tuple[str, int], int] = {}
    kinds = [(re.sub(r"\d+", "", name), len(w.shape)) for name, w in zip(probe.names, probe.recipe.weights)]
    chosen = [firsts.setdefault(kind, number) for number, kind in enumerate(kinds)]
    if len(kinds) < MANY_WEIGHTS or len(firsts) > len(kinds) / 2 or probe.recipe.factory():
        return None
    starts = np.searchsorted(probe.weight_of, np.arange(len(kinds)))
    twin = np.arange(probe.size) + (starts[chosen] - starts)[probe.weight_of]
    random = np.random.RandomState(2)
    for step, (sizes, weight) in itertools.product(_STEPS, _TRIALS):
        gradients = np.array(sizes)[:, None] * random.normal(size=(2, probe.size))
        weights = weight * random.uniform(1, 2, probe.size)
        shares = random.uniform(0.5, 2, (probe.count, probe.recipe.replicas))  # Equal ones would hide a missing mean.
        steps = probe.run(Trial(gradients[:, twin], weights[twin], step, shares))
        if not _are_equal(steps, steps[:, twin]):
            return None
    last = max(number for number, first in enumerate(chosen) if number != first)
    return chosen if _sway_the_rest_alike(probe, last, chosen[last]) else None


def _sway_the_rest_alike(probe: Probe, *pair: int) -> bool:
    """Whether it is the same to all other weights which of two has a huge gradient. With a norm per stage it is not."""
    is_other, found = ~np.isin(probe.weight_of, pair), []
    for number in pair:
        gradients = np.full((2, probe.size), 1e-3)
        gradients[0, probe.weight_of == number] = 1e7
        found.append(np.vstack([probe.run(Trial(gradients, start=step))[:, is_other] for step in _STEPS[:2]]))
    return _are_equal(*found)


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    return np.allclose(first, second, rtol=1e-5, atol=0, equal_nan=True)


def holds_for_all(config: Mapping[str, Any], names: list[str], chosen: list[int]) -> bool:
    """Whether each list of patterns in a config that was found for the stand-ins treats every weight as its own."""
    lists = [value for key, value in config.items() if key == "var_list" or key.startswith("exclude_")]
    for patterns in [*lists, *(group["match"] for group in config.get("groups", ()))]:
        if callable(patterns) or not all(isinstance(pattern, str) for pattern in patterns):
            return False
        matches = [any(regex.search(pattern, name) for pattern in patterns) for name in names]
        if matches != [matches[number] for number in chosen]:
            return False
    return True
