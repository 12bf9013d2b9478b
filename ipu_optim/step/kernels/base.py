"""What `Update` asks of a kernel."""

from __future__ import annotations

from typing import Callable, Mapping, NamedTuple, Protocol, Sequence

import tensorflow as tf

from ipu_optim.state.cohorts import Cohort
from ipu_optim.step.decay import Decay
from ipu_optim.targets import Target


class Item(NamedTuple):
    """One weight's part in an update."""

    weight: tf.Variable
    updated: tf.Variable
    """The variable that the algorithm changes: the weight, or its float32 copy."""
    gradient: tf.Tensor
    """The true one, in float32."""


class Kernel(Protocol):
    needs_float32_weights: bool
    applies_constraints: bool

    def trace(
        self,
        build: Callable[[], tf.compat.v1.train.Optimizer],
        items: Mapping[Cohort, Sequence[Item]],
        decay: Decay,
        target: Target,
    ) -> None:
        """Add the ops of one update to the current function, and create the state that does not exist yet.

        `build` calls the algorithm's builder with this update's rate and options.
        """

    def slot_names(self) -> Sequence[str]:
        """Name the slots that some weight has."""

    def check_sharding(self, sharded_from: int | None) -> None:
        """Refuse to train with state that cannot be sharded.

        Slots are sharded from `sharded_from` bytes. Loading such state is no fault, so this is apart.
        """
