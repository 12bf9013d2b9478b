"""What `Update` asks of a kernel."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Protocol, Sequence

import tensorflow as tf

from ipu_optim.step.decay import Decay
from ipu_optim.targets import Target


class Item(NamedTuple):
    """One weight's part in an update."""

    weight: tf.Variable
    updated: tf.Variable
    """The variable that the algorithm changes: the weight, or its float32 copy."""
    gradient: tf.Tensor
    """The true one, in float32."""


class Batch(NamedTuple):
    """Weights that take one set of the algorithm's scalars."""

    items: Sequence[Item]
    scalar: Callable[[str, Any, tf.DType], tf.Variable]
    """Returns that set's variable of a name, which is created with a value and a dtype if need be."""


class Kernel(Protocol):
    needs_float32_weights: bool
    applies_constraints: bool

    def trace(
        self,
        build: Callable[[], tf.compat.v1.train.Optimizer],
        batches: Sequence[Batch],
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
