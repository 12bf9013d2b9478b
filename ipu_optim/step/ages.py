"""Which weights share the algorithm's scalars, such as the powers behind Adam's bias correction.

Those scalars say how long the weights have trained. The weights of the first update share one set. A weight that
joins later is younger, so it gets a set of its own, and takes the steps that a fresh optimizer would. So does each
weight of a group. Its age then stays with it, however the groups are changed between two parts of a run.
"""

from __future__ import annotations

from typing import Callable, Sequence

import tensorflow as tf


class Ages:
    def __init__(self, is_grouped: Callable[[tf.Variable], bool]) -> None:
        self._is_grouped = is_grouped
        self._is_late: dict[int, bool] = {}
        self._weights: list[tf.Variable] = []  # Holding a weight keeps its id unique.
        self.has_begun = False
        """Whether the shared scalars belong to some weights already, here or in a checkpoint."""
        self.founders = 0
        """How many weights share them."""

    def is_late(self, weight: tf.Variable) -> bool:
        return self._is_late.get(id(weight), self.has_begun) or self._is_grouped(weight)

    def is_settled(self, weight: tf.Variable) -> bool:
        return id(weight) in self._is_late

    def settle(self, weights: Sequence[tf.Variable], *, late: bool | None = None) -> None:
        """Fix the place of those weights that have none yet. By default, they are late if others have begun."""
        late = self.has_begun if late is None else late
        for weight in weights:
            if not self.is_settled(weight):
                self._is_late[id(weight)] = late
                self._weights.append(weight)
                self.founders += not self.is_late(weight)
        self.has_begun |= self.founders > 0
