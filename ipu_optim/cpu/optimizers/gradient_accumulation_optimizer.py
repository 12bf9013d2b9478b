"""Gradient accumulation for loops that are not pipelines."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import accumulation, compiling, functions, markers, program, replica_state, sparse, system
from ipu_optim.cpu.gradient_accumulation import GradientAccumulationReductionMethod
from ipu_optim.cpu.optimizers.cross_replica_optimizer import CrossReplicaOptimizer
from ipu_optim.cpu.optimizers.ipu_optimizer import IpuOptimizer
from ipu_optim.device.memory import Offloading


class GradientAccumulationOptimizerV2(IpuOptimizer):
    """Updates once per `num_mini_batches` iterations of the loop around it, whose count that must divide."""

    def __init__(
        self,
        opt: tf.compat.v1.train.Optimizer,
        num_mini_batches: int,
        offload_weight_update_variables: bool | None = None,
        replicated_optimizer_state_sharding: bool | None = False,
        dtype: Any = None,
        reduction_method: GradientAccumulationReductionMethod | str = GradientAccumulationReductionMethod.SUM,
        name: str = "GradientAccumulationOptimizerV2",
    ) -> None:
        super().__init__(opt, name)
        if num_mini_batches < 1:
            raise ValueError(f"num_mini_batches is {num_mini_batches}: give at least 1.")
        accumulation.check_state_sharding(offload_weight_update_variables, replicated_optimizer_state_sharding)
        self._count, self._dtype = num_mini_batches, dtype
        self._offloading = Offloading(
            offload_weight_update_variables, state_sharding=replicated_optimizer_state_sharding
        )
        self._method = GradientAccumulationReductionMethod.parse(reduction_method)

    @_compat.unannotated
    def apply_gradients(self, grads_and_vars: Any, global_step: Any = None, name: str | None = None) -> Any:
        pairs = list(grads_and_vars)
        specs = [tf.TensorSpec(v.shape, accumulation.dtype_for(v, self._dtype)) for g, v in pairs if g is not None]
        specs.append(tf.TensorSpec([], tf.int32))
        with self._graph_around_the_loop().as_default():
            handles = [replica_state.hidden_variable(spec) for spec in specs]
            for handle, spec in zip(handles, specs):
                replica_state.assign(handle, tf.zeros(spec.shape, spec.dtype))
        *totals, index = map(replica_state.read, handles, specs)
        gradients = [sparse.dense(g) for g, _ in pairs if g is not None]
        totals = [accumulation.add(t, g, self._method, index, self._count) for t, g in zip(totals, gradients)]

        def store(values: Sequence[tf.Tensor]) -> list[tf.Operation]:
            return list(map(replica_state.assign, handles, values))

        def update() -> tf.Tensor:
            remaining = iter(totals)
            accumulated = [(None if g is None else next(remaining), v) for g, v in pairs]
            behind = accumulation.Update(self._count, self._method, shards_state=self._offloading.shards_state)
            with accumulation.weight_update(behind):
                applied = self._opt.apply_gradients(accumulated, global_step, name)
            used = [x for x in _compat.captured(tf.compat.v1.get_default_graph()) if x.dtype == tf.resource]
            if len(used) > len(gradients):  # The update has variables besides the weights.
                compiling.declare_offloading(self._offloading)
            return functions.after([applied, *store([tf.zeros(spec.shape, spec.dtype) for spec in specs])])

        def wait() -> tf.Tensor:
            return functions.after(store([*totals, index + 1]))

        return tf.group(tf.cond(index + 1 >= self._count, update, wait, name=markers.WEIGHT_UPDATE))

    def _graph_around_the_loop(self) -> tf.Graph:
        """Return the graph that holds the innermost loop, and refuse a loop that the device would."""
        loop = next(filter(_compat.is_loop_body, _compat.enclosing_graphs()), None)
        iterations, problem = getattr(loop, system.LOOP_COUNT, None), None
        if loop is None or accumulation.current():
            problem = "only works in a loop, and a pipeline accumulates by itself. Use it inside loops.repeat"
        elif iterations is not None and iterations % self._count:
            problem = f"accumulates {self._count} of the loop's {iterations} iterations. Make that divide evenly"
        if problem:
            message = f"{type(self).__name__} {problem}."
            if not program.is_tracing():
                raise tf.errors.FailedPreconditionError(None, None, message)
            markers.declare(refusal=["FailedPreconditionError", message])
        return _compat.graph_around(loop) if loop else tf.compat.v1.get_default_graph()


class CrossReplicaGradientAccumulationOptimizerV2(GradientAccumulationOptimizerV2):
    """Accumulates, and then averages over replicas."""

    def __init__(
        self,
        opt: tf.compat.v1.train.Optimizer,
        num_mini_batches: int,
        offload_weight_update_variables: bool | None = None,
        replicated_optimizer_state_sharding: bool | None = False,
        dtype: Any = None,
        reduction_method: GradientAccumulationReductionMethod | str = GradientAccumulationReductionMethod.SUM,
        name: str = "CrossReplicaGradientAccumulationOptimizerV2",
    ) -> None:
        offloading = offload_weight_update_variables, replicated_optimizer_state_sharding
        super().__init__(CrossReplicaOptimizer(opt), num_mini_batches, *offloading, dtype, reduction_method, name)
