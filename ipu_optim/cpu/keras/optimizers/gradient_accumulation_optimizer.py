"""Accumulation around a Keras optimizer, for loops that are not pipelines."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, Callable, Iterable

import tensorflow as tf

from ipu_optim.cpu._compat import wrapped
from ipu_optim.cpu._compat.wrapped import Pairs
from ipu_optim.cpu._engine import accumulation
from ipu_optim.cpu.gradient_accumulation import GradientAccumulationReductionMethod as Method
from ipu_optim.cpu.keras.optimizers._wrapper import Wrapper, serializable, tensorflow_variable
from ipu_optim.cpu.optimizers import GradientAccumulationOptimizerV2


@serializable
class GradientAccumulationOptimizer(Wrapper):
    """Updates once per `num_mini_batches` iterations of the loop around it. With a count of 1, this is `opt` itself.

    Each micro-batch's gradients are summed over replicas, clipped and transformed *before* they are accumulated.
    """

    def __new__(cls, opt: Any = None, num_mini_batches: int = 0, *_: Any, **kwargs: Any) -> Any:
        return kwargs.get("als_optimizer", opt) if num_mini_batches == 1 else super().__new__(cls)

    def __init__(
        self,
        opt: Any,
        num_mini_batches: int,
        offload_weight_update_variables: bool | None = None,
        replicated_optimizer_state_sharding: bool | None = False,
        dtype: Any = None,
        reduction_method: Method | str = Method.SUM,
        name: str = "GradientAccumulationOptimizer",
    ) -> None:
        self._check_kind(opt)
        if num_mini_batches < 1:
            raise ValueError(f"num_mini_batches is {num_mini_batches}: give at least 1.")
        accumulation.check_state_sharding(offload_weight_update_variables, replicated_optimizer_state_sharding)
        super().__init__(opt, name)
        self._options = SimpleNamespace(
            num_mini_batches=num_mini_batches,
            offload_weight_update_variables=offload_weight_update_variables,
            replicated_optimizer_state_sharding=replicated_optimizer_state_sharding,
            dtype=dtype.name if isinstance(dtype, tf.DType) else dtype,
            reduction_method=Method.parse(reduction_method).name,
        )

    def apply_gradients(
        self, grads_and_vars: Iterable[Any], name: str | None = None, experimental_aggregate_gradients: bool = True
    ) -> Any:
        return self._accumulate(self._begin(grads_and_vars), self._update, aggregate=experimental_aggregate_gradients)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **vars(self._options)}

    def _check_kind(self, opt: Any) -> None:
        if isinstance(opt, Wrapper):
            raise TypeError(
                f"opt is a {type(opt).__name__}. Give a plain optimizer, or use ALSGradientAccumulationOptimizer."
            )

    def _accumulate(self, pairs: Pairs, update: Callable[[Pairs], Any], *, aggregate: bool) -> Any:
        pairs = wrapped.summed_over_replicas(self._stock(), pairs) if aggregate else pairs
        pairs = wrapped.transformed(self._stock(), pairs)

        def apply(totals: Pairs, *_: Any) -> Any:
            return update([(total, weight) for (total, _), (_, weight) in zip(totals, pairs)])

        inner = SimpleNamespace(get_name=self.get_name, apply_gradients=apply)
        accumulator = GradientAccumulationOptimizerV2(inner, **vars(self._options))
        return accumulator.apply_gradients([(gradient, tensorflow_variable(weight)) for gradient, weight in pairs])
