"""Keeping gradients and updates on the IPUs of the ops that they belong to."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim._compat import unannotated
from ipu_optim.cpu import sharding
from ipu_optim.cpu.optimizers.ipu_optimizer import IpuOptimizer


class ShardedOptimizer(IpuOptimizer):
    """For a model that is divided with `ipu_shard`. It changes no number."""

    def __init__(self, optimizer: tf.compat.v1.train.Optimizer) -> None:
        super().__init__(optimizer, "ShardedOptimizer")

    def compute_gradients(self, loss: Any, var_list: Any = None, **kwargs: Any) -> Any:
        pairs = super().compute_gradients(loss, var_list, **{**kwargs, "colocate_gradients_with_ops": True})
        sharding.propagate_sharding(tf.compat.v1.get_default_graph())
        return pairs

    @unannotated
    def apply_gradients(self, grads_and_vars: Any, global_step: Any = None, name: str | None = None) -> Any:
        applied = self._opt.apply_gradients(grads_and_vars, global_step, name)
        sharding.propagate_sharding(tf.compat.v1.get_default_graph())
        return applied
