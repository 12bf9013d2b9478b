"""The replicas of an IPU device, or of the fallback. Under PopDist they span all processes."""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.backend import api
from ipu_optim.target import on_host


class DeviceReplicas:
    def mean(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if on_host():
            return list(tensors)
        means = []
        for tensor in tensors:  # One op each: they lie on different IPUs, and the compiler combines them.
            with _compat.colocated(tensor):
                means.append(api().cross_replica_ops.cross_replica_mean(tensor))
        return means

    def count(self) -> tf.Tensor:
        one = tf.constant(1.0)
        return one if on_host() else api().cross_replica_ops.cross_replica_sum(one)
