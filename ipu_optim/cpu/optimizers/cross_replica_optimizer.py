"""Averaging gradients over replicas."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim._compat import unannotated
from ipu_optim.cpu.ops.cross_replica_ops import cross_replica_mean
from ipu_optim.cpu.optimizers.ipu_optimizer import IpuOptimizer


class CrossReplicaOptimizer(IpuOptimizer):
    """Gives `opt` the mean of the replicas' gradients, once per update."""

    def __init__(self, opt: tf.compat.v1.train.Optimizer, name: str = "CrossReplicaOptimizer") -> None:
        super().__init__(opt, name)

    @unannotated
    def apply_gradients(self, grads_and_vars: Any, global_step: Any = None, name: str | None = None) -> Any:
        means = [(None if g is None else cross_replica_mean(g), v) for g, v in grads_and_vars]
        return super().apply_gradients(means, global_step, name)
