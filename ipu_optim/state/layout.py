"""What an optimizer keeps, as plain values. A snapshot is held against this before any variable need exist."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, Collection, Mapping, Sequence

import numpy as np

from ipu_optim.state.snapshot import Key, Values


@dataclass(frozen=True)
class SlotLayout:
    shape: tuple[int, ...] | None
    """None if only a stock optimizer knows it."""
    dtype: np.dtype[Any]
    holds_squares: bool = False
    """float16 then stores their roots."""


class WindowRole(enum.Enum):
    IN_THE_FIRST = enum.auto()
    OWNER = enum.auto()
    """Its window's scalars are stored under it."""
    IN_ANOTHERS = enum.auto()


@dataclass(frozen=True)
class WeightLayout:
    name: str
    shape: tuple[int, ...]
    algorithm: str
    slots: Mapping[str, SlotLayout] | None
    """None if the algorithm cannot be asked before it runs. What was saved is then taken as it is."""
    scalars: Values = field(default_factory=dict)
    """The algorithm's scalars, at their first values."""
    is_grouped: bool = False
    window: WindowRole | None = None
    """None until it has been in a window."""


@dataclass(frozen=True)
class CohortLayout:
    """Weights that share one set of the algorithm's scalars."""

    members: Sequence[Key]
    is_first: bool
    is_traced: bool
    """Whether a graph updates them, which cannot be given other variables any more."""
    values: Values | None = None
    """The scalars now, unless only a session has them."""


@dataclass(frozen=True)
class Layout:
    algorithm: str
    weights: Mapping[Key, WeightLayout]
    """Those that are being restored, and the others of their cohorts."""
    restored: Collection[Key]
    cohorts: Sequence[CohortLayout] = ()
    has_slots: bool = True
    """Whether the algorithm outside any group has."""
    accumulation_count: int | None = None
    gradient_dtype: str = "float32"
    counts_tokens: bool = False
    adapts_loss_scale: bool = False
    average_slot: str | None = None
    takes_back_averages: bool = False
    """Whether a Keras optimizer is there to put the trained weights back in the place of their averages."""
    factory_rate: float | None = None
