"""Graphcore's compiler, for an IPU or the SDK's emulator."""

from __future__ import annotations

from typing import Any, Mapping

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.backend import SDK, api
from ipu_optim.device.arithmetic import Behaviour
from ipu_optim.device.memory import RemoteMemory
from ipu_optim.device.numbers import overflow_is_visible
from ipu_optim.errors import ConfigError
from ipu_optim.targets import overflow
from ipu_optim.targets.base import HIDDEN_OVERFLOW, Accumulation, Replicated, traces_float16


class Compiler(Replicated):
    is_ipu = True
    # A branch would hold copies of all weights and state at once, and keep the compiler from offloading or
    # sharding them piece by piece.
    skips_by_selection = True

    def accumulation(self, callers: _compat.Callers) -> Accumulation | None:
        graphs = [graph for graph in _compat.enclosing_graphs() if graph.building_function]
        marks = [op for graph in graphs for op in graph.get_operations() if op.type == "GradientAccumulationCount"]
        if not marks:
            return None
        # In the update's graph the count is only a placeholder. Where the callers do not show it either, it is
        # still checked on the device.
        pipeline = callers.sdk_accumulation(SDK)
        count = tf.get_static_value(pipeline.get("gradient_accumulation_count"))
        shards_state = pipeline.get("replicated_optimizer_state_sharding", False) is not False
        return Accumulation(
            marks[0].inputs[0] if count is None else int(count),
            getattr(pipeline.get("reduction_method"), "name", None),
            shards_state,
            serial=pipeline.get("batch_serialization_iterations", 1),
            sharded_from=_smallest_sharded(pipeline) if shards_state else None,
        )

    def as_gradient(self, value: Any) -> Any:
        """An accumulator goes to the stage that feeds it, and a variable's is allowed only in a backward stage.

        So the value is made to depend on the last backward stage, by a select between two equal operands, which a
        later pass removes.
        """
        stages = [op for op in tf.compat.v1.get_default_graph().get_operations() if op.type == "PipelineStageBackward"]
        if not stages:
            return value
        last = max(stages, key=lambda op: op.get_attr("stage_id"))
        outputs = [x for x in last.outputs if x.dtype.is_floating and x.shape.num_elements()]
        return tf.where(tf.reduce_all([tf.math.is_finite(tf.reshape(x, [-1])[0]) for x in outputs]), value, value)

    def tell(self, message: str, value: Any) -> Any:
        return api().internal_ops.print_tensor(value, name=message)

    def require_visible_overflow(self) -> None:
        try:
            configs, reason = api().config.get_ipu_config()[:1], "this IPU saturates float16 or stops at it"
        except RuntimeError:
            configs, reason = overflow.exposed(), "the IPU is not configured yet, and by default it saturates float16"
        if traces_float16() and not any(overflow_is_visible(config.floating_point_behaviour) for config in configs):
            raise ConfigError(HIDDEN_OVERFLOW(reason), key="loss_scale")

    def rounds_stochastically(self) -> bool:
        return sdk_rounds_stochastically()


def _smallest_sharded(pipeline: Mapping[str, Any]) -> int | None:
    """`pipeline` has the variables of the SDK's function, which has filled in its `device_mapping`."""
    if pipeline.get("offload_weight_update_variables") is False:
        return None
    highest = max(0, *tf.nest.flatten(list(pipeline.get("device_mapping", [0]))))
    try:
        config = api().config.get_ipu_config()[0]
    except RuntimeError:  # It is not configured yet.
        return RemoteMemory().smallest_sharded(None, highest)
    remote = RemoteMemory(smallest=config.minimum_remote_tensor_size)
    return remote.smallest_sharded(config.device_config[0].auto_count or None, highest)


def sdk_rounds_stochastically() -> bool:
    try:
        config = api().config.get_ipu_config()[0]
    except RuntimeError:  # It is not configured yet.
        return False
    rounding = ("OFF", "ON", "REPLICA_IDENTICAL_ONLY")[config.floating_point_behaviour.esr]  # As in `config.proto`.
    return Behaviour(esr=rounding, prng_stability=config.enable_experimental_prng_stability).rounds_updates
