"""The loss scale at which gradients were taken.

Two models may share a scale that changes. If both losses are scaled first, the first update may then change the scale
before the second has undone it.
"""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.errors import ConfigError

_ELSEWHERE = (
    "Two models share a loss scale that changes, and these gradients were taken in another tf.function, so it is not "
    "known at which scale. Take and apply them in one function, or give each model its own optimizer function."
)


class UsedScales:
    def __init__(self) -> None:
        self._latest: tf.Tensor | None = None
        self._updated_since: set[int] = set()
        self._of_weight: dict[int, tf.Tensor] = {}
        self._models: list[set[int]] = []
        """The weights of each update so far."""

    def note(self, scale: tf.Tensor) -> None:
        """Record that a loss was multiplied by this."""
        self._latest, self._updated_since = scale, set()

    def bind(self, weights: Sequence[tf.Variable]) -> None:
        """Record that the latest loss was differentiated by these weights."""
        if self._latest is not None:
            self._of_weight.update(dict.fromkeys(map(id, weights), self._latest))

    def peek(self, weights: Sequence[tf.Variable]) -> tf.Tensor | None:
        """Return the scale of the gradients that these weights are about to get. None stands for the current one."""
        keys = set(map(id, weights))
        scale = next((self._of_weight[key] for key in keys if key in self._of_weight), None)
        if scale is None and not keys & self._updated_since:
            scale = self._latest
        if scale is None or _is_in_reach(scale):
            return scale
        if keys and any(keys.isdisjoint(other) for other in self._models):
            raise ConfigError(_ELSEWHERE, key="loss_scale")
        return None

    def take(self, weights: Sequence[tf.Variable]) -> tf.Tensor | None:
        """Like `peek`, for an update, which uses the gradients up."""
        scale, keys = self.peek(weights), set(map(id, weights))
        for key in keys:
            self._of_weight.pop(key, None)
        self._updated_since |= keys
        if keys not in self._models:
            self._models.append(keys)
        return scale


def _is_in_reach(tensor: tf.Tensor) -> bool:
    """A function would capture an eager value for good, and another function's value cannot be read at all."""
    if _compat.is_eager_tensor(tensor):
        return bool(tf.executing_eagerly())
    return not tf.executing_eagerly() and any(tensor.graph is graph for graph in _compat.enclosing_graphs())
