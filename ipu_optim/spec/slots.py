"""The state that an algorithm declares for each weight."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Optional, Sequence, Tuple

import tensorflow as tf

from ipu_optim import schema
from ipu_optim.spec.options import parse_dtype

Shape = Tuple[int, ...]


@dataclass(frozen=True)
class Slot:
    """One piece of an `UpdateRule`'s state, which each weight has a variable for. Its name is its key in `slots`.

    Attributes:
        initial: The first value of each element.
        shape: From a weight's shape, a tuple, to the slot's. By default they are the same. A weight for which it
            returns None has no such variable, and the rule's `update` takes and returns None in its place.
        dtype: How it is stored, whatever a `state_dtype` for all slots says. One that names this slot still wins.

    Example:
        rows = ipu_optim.Slot(shape=lambda shape: shape[:-1] if len(shape) > 1 else None)
        assert rows.shape_for((3, 4)) == (3,) and rows.shape_for((4,)) is None
    """

    initial: float = 0.0
    shape: Callable[[Shape], Optional[Sequence[int]]] | None = None
    dtype: str | tf.DType | None = None

    def __post_init__(self) -> None:
        if self.shape is not None and not callable(self.shape):
            schema.refuse("Slot.shape", self.shape, "give a function of the weight's shape, as in lambda shape: ().")
        if self.dtype is not None:
            object.__setattr__(self, "dtype", parse_dtype("Slot.dtype", self.dtype))

    def shape_for(self, weight: Sequence[int]) -> Shape | None:
        """Return the slot's shape for a weight of this shape, or None if such a weight does not have it."""
        shape = self.shape(tuple(weight)) if self.shape else weight
        return None if shape is None else tuple(schema.convert("Slot.shape", list(shape), Tuple[schema.Steps, ...]))
