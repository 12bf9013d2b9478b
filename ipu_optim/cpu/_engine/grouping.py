"""The arithmetic of a group norm, in float32."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim.cpu._engine import markers


class Grouping:
    """A batch whose channels, on axis 1 or the last, are split into groups: in runs, or `strided`."""

    def __init__(self, inputs: tf.Tensor, axis: int, groups: int, *, strided: bool) -> None:
        rank, channels = inputs.shape.rank, inputs.shape.as_list()[axis]
        if groups < 1 or channels % groups:
            raise ValueError(f"groups is {groups}: give a divisor of the {channels} channels.")
        self._inputs, self._axes = inputs, [1, 2 if strided else 3]
        self._back = [0, rank - 1, *range(1, rank - 1)] if axis < rank - 1 else None
        self._channels_last = tf.transpose(inputs, [0, *range(2, rank), 1]) if self._back else inputs
        split = [channels // groups, groups] if strided else [groups, channels // groups]
        wide = markers.lone_cast(self._channels_last, tf.float32)
        self._grouped = tf.reshape(wide, [tf.shape(inputs)[0], -1, *split])
        self._per_group = [-1, 1, 1, groups] if strided else [-1, 1, groups, 1]

    def statistics(self, epsilon: float) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the mean and the inverse standard deviation of each example's groups, as vectors."""
        mean, variance = tf.nn.moments(self._grouped, self._axes)
        return tf.reshape(mean, [-1]), tf.reshape(tf.math.rsqrt(variance + epsilon), [-1])

    def normalized(self, gamma: Any, beta: Any, mean: tf.Tensor, inverse_deviation: tf.Tensor) -> tf.Tensor:
        y = (self._grouped - tf.reshape(mean, self._per_group)) * tf.reshape(inverse_deviation, self._per_group)
        y = tf.reshape(y, tf.shape(self._channels_last)) * gamma + beta
        y = tf.transpose(y, self._back) if self._back else y
        return tf.ensure_shape(markers.lone_cast(y, self._inputs.dtype), self._inputs.shape)
