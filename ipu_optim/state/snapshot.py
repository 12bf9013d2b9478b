"""Saved state as plain values: as a file has it, and in the one form that the rest of the package reads."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Hashable, Mapping, Protocol, Sequence

import numpy as np

Key = Hashable
"""What a file knows a weight by: a name, a position or a node's number."""


class Value(Protocol):
    """An array, or something that `np.asarray` can read from its file when it is needed."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __array__(self) -> np.ndarray: ...


Values = Mapping[str, Value]


@dataclass(frozen=True)
class Notes:
    """What a file says about its state in words. Older files say less."""

    algorithms: str | None = None
    """The algorithm's name, and after each `+` that of another which a group has."""
    factory_rate: float | None = None
    """What `base_learning_rate` was before any callback changed it."""
    saved_while_averaged: bool = False
    """Whether it was saved inside `averaged_weights()`, and so lacks the weights that were trained."""
    weights: Sequence[str] | None = None
    """In Keras's files, which know a weight by its position, the name of the weight at each position."""
    lists_whole_model: bool = False
    """Whether those are all weights of a model, frozen or not."""


@dataclass(frozen=True)
class Raw:
    """A file's values under their stored names, in whichever layout the release that wrote it had."""

    scalars: Values
    """All that belongs to no one weight."""
    slots: Mapping[Key, Values]
    notes: Notes = Notes()


@dataclass(frozen=True)
class Window:
    """The scalars of an accumulation that the step does itself."""

    micro_batches: int
    loss_scale: Value | None
    """The scale at which its gradients were summed."""
    token_count: Value | None
    examples: Value | None


@dataclass(frozen=True)
class WeightState:
    slots: Values = field(default_factory=dict)
    """The algorithm's, such as Adam's `m` and `v`."""
    scalars: Values = field(default_factory=dict)
    """The algorithm's scalars as they apply to this weight, such as `beta1_power`."""
    in_first_cohort: bool = False
    """Whether it shared them with the weights of the optimizer's first update."""
    master: Value | None = None
    average: Value | None = None
    accumulator: Value | None = None
    """Its gradients so far in a window: their sum in float32, or their mean in float16."""
    window: Window | None = None
    """The window whose scalars are stored under this weight."""


@dataclass(frozen=True)
class Snapshot:
    counters: Values
    """The step's scalars: counts, the loss scale and reports."""
    by_name: Values
    """The algorithm's variables that are under no weight: the first cohort's scalars, and any that it made itself."""
    weights: Mapping[Key, WeightState]
    first_window: Window | None
    notes: Notes

    @property
    def open_windows(self) -> list[Window]:
        """Those that hold micro-batches."""
        windows = [self.first_window, *(weight.window for weight in self.weights.values())]
        return [window for window in windows if window and window.micro_batches]

    def count(self, name: str) -> int:
        return int(np.asarray(self.counters.get(name, 0)))
