"""Changing each gradient as it is computed."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf

from ipu_optim.cpu.optimizers.ipu_optimizer import IpuOptimizer


class MapGradientOptimizer(IpuOptimizer):
    """Calls a function on each micro-batch's gradient, even if that is None, and on its variable's value."""

    def __init__(
        self,
        wrapped_optimizer: tf.compat.v1.train.Optimizer,
        gradient_mapping_function: Callable[[Any, tf.Tensor], Any],
        name: str = "MapGradientOptimizer",
    ) -> None:
        super().__init__(wrapped_optimizer, name)
        self._map = gradient_mapping_function

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return [(self._map(g, v.value()), v) for g, v in self._opt.compute_gradients(*args, **kwargs)]
