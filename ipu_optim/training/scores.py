"""Averaging a task's scores over micro-batches and workers."""

from __future__ import annotations

import math
from typing import Mapping, Sequence

import numpy as np

from ipu_optim.replicas.workers import Workers


class Means:
    """The means of a task's scores over micro-batches, weighted if the task has a `weight` output."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._sums = np.zeros(len(self._names) + 1)
        self._seconds: list[float] = []

    def add(
        self, outputs: Mapping[str, np.ndarray], seconds: float | None = None, shares: np.ndarray | float = 1.0
    ) -> None:
        """`shares` says how much of a whole micro-batch each one stands for."""
        weights = outputs.get("weight", np.ones_like(outputs["loss"])) * shares
        counted = weights != 0
        with np.errstate(invalid="ignore"):
            self._sums += [*(outputs[name][counted] @ weights[counted] for name in self._names), weights.sum()]
        if seconds is not None:
            self._seconds.append(seconds)

    @property
    def runs_per_second(self) -> float:
        """NaN if no run was timed."""
        return len(self._seconds) / sum(self._seconds) if self._seconds else math.nan

    def result(self, workers: Workers | None) -> dict[str, float]:
        *sums, total = map(float, workers.mean(self._sums) if workers else self._sums)
        return {name: value / total if total else math.nan for name, value in zip(self._names, sums)}
