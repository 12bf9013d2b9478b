"""The replicas of an IPU device, or of the fallback. Under PopDist they span all processes."""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from ipu_optim.targets import Target


class DeviceReplicas:
    def __init__(self, target: Target) -> None:
        self._target = target

    def mean(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """One op each, since they lie on different IPUs.

        The compiler combines them only up to `IPUConfig.optimizations.maximum_cross_replica_sum_buffer_size`,
        which is 0 by default.
        """
        return [self._target.replica_mean(tensor) for tensor in tensors]

    def count(self) -> tf.Tensor:
        return self._target.replica_count()
