"""The base of optimizers that wrap another."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim._compat import unannotated


class IpuOptimizer(tf.compat.v1.train.Optimizer):
    """Passes everything on to `opt`."""

    def __init__(self, opt: tf.compat.v1.train.Optimizer, name: str | None = None) -> None:
        if not hasattr(opt, "get_name"):
            raise ValueError(f"{type(self).__name__} wraps version 1 optimizers. Use one from tf.compat.v1.train.")
        super().__init__(use_locking=False, name=name)
        self._opt = opt

    def compute_gradients(self, loss: Any, var_list: Any = None, **kwargs: Any) -> Any:
        return self._opt.compute_gradients(loss, var_list=var_list, **kwargs)

    @unannotated
    def apply_gradients(self, grads_and_vars: Any, global_step: Any = None, name: str | None = None) -> Any:
        return self._opt.apply_gradients(grads_and_vars, global_step, name)

    def get_name(self) -> str:
        return self._opt.get_name()

    def get_slot(self, var: tf.Variable, name: str) -> Any:
        return self._opt.get_slot(var, name)

    def get_slot_names(self) -> list[str]:
        return self._opt.get_slot_names()

    def variables(self) -> list[tf.Variable]:
        return self._opt.variables()
