"""Parameter servers, where the mean is taken before the step (synchronous) or not at all (asynchronous)."""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf


def hold(weights: Sequence[tf.Variable]) -> bool:
    return any(tf.DeviceSpec.from_string(weight.device or "").job == "ps" for weight in weights)


class ServerReplicas:
    def __init__(self, count: int) -> None:
        self._count = count

    def mean(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return list(tensors)

    def count(self) -> tf.Tensor:
        return tf.constant(float(self._count))
