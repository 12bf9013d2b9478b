"""Letting a few weights stand for those of a large model, whose layers repeat."""

from __future__ import annotations

import re
from typing import Any, Mapping

import numpy as np
import regex

from ipu_optim.auditing.probe import MANY_WEIGHTS, Probe, Trial

_STEPS = (0, 2**10, 2**20)
_SIZES = (1e-9, 1e-3, 1e3)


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
    for step, size, weight in ((step, size, weight) for step in _STEPS for size, weight in zip(_SIZES, (0, 1, 1))):
        gradients, weights = size * random.normal(size=(2, probe.size)), weight * random.uniform(1, 2, probe.size)
        steps = probe.run(Trial(gradients[:, twin], weights[twin], step))
        if not np.allclose(steps, steps[:, twin], rtol=1e-5, atol=0, equal_nan=True):
            return None
    return chosen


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
