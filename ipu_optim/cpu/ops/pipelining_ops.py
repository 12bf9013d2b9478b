"""`pipeline()`: its arguments, checked as the SDK checks them."""

from __future__ import annotations

import enum
import numbers
from typing import Any, Callable, Sequence

import tensorflow as tf

from ipu_optim.cpu._engine import accumulation, arguments, host, markers, pipeline_loop, program, system, verdict
from ipu_optim.cpu._engine.micro_batch import Plan
from ipu_optim.cpu._engine.optimizer_output import OptimizerFunctionOutput
from ipu_optim.cpu._engine.settings import check_poplar_options
from ipu_optim.cpu._engine.stages import ALL_DEVICES
from ipu_optim.cpu.gradient_accumulation import GradientAccumulationReductionMethod as Method
from ipu_optim.cpu.ipu_infeed_queue import IPUInfeedQueue
from ipu_optim.cpu.ipu_outfeed_queue import IPUOutfeedMode, IPUOutfeedQueue
from ipu_optim.device.memory import Offloading

# Private in the SDK, but its examples and tests use them.
_ALL_DEVICES, _to_flat_list = ALL_DEVICES, arguments.flattened


class PipelineSchedule(enum.IntEnum):
    """All schedules give the same numbers, but each allows other accumulation counts."""

    Grouped, Interleaved, Sequential = range(3)


class RecomputationMode(enum.Enum):
    Auto, RecomputeThenBackpropagate, RecomputeAndBackpropagateInterleaved = range(3)


class PipelineStageOptions:
    """Poplar options for one stage. They are checked, and have no effect on a CPU."""

    def __init__(self, convolution_options: Any = None, matmul_options: Any = None, slice_options: Any = None) -> None:
        check_poplar_options("convolution_options", convolution_options or {})
        check_poplar_options("matmul_options", matmul_options or {})
        check_poplar_options("slice_options", slice_options or {})


def recomputation_checkpoint(tensors: Any, name: str | None = None) -> Any:
    """Return the tensors. Recomputation saves memory on an IPU, and changes no value."""
    with tf.name_scope(markers.CHECKPOINT):
        return tf.nest.map_structure(lambda tensor: tf.identity(tensor, name), tensors)


def pipeline(
    computational_stages: Sequence[Any],
    gradient_accumulation_count: Any = None,
    gradient_accumulation_dtype: Any = None,
    gradient_accumulation_for_captured_grads: bool = True,
    repeat_count: int = 1,
    batch_serialization_iterations: int = 1,
    inputs: Any = None,
    infeed_queue: IPUInfeedQueue | None = None,
    outfeed_queue: IPUOutfeedQueue | None = None,
    optimizer_function: Callable[..., OptimizerFunctionOutput] | None = None,
    device_mapping: Sequence[Any] | None = None,
    pipeline_schedule: PipelineSchedule | None = None,
    recomputation_mode: RecomputationMode | None = None,
    forward_propagation_stages_poplar_options: Sequence[PipelineStageOptions] | None = None,
    backward_propagation_stages_poplar_options: Sequence[PipelineStageOptions] | None = None,
    weight_update_poplar_options: PipelineStageOptions | None = None,
    offload_weight_update_variables: bool | None = None,
    replicated_optimizer_state_sharding: bool | None = False,
    offload_activations: bool | None = None,
    offload_gradient_accumulation_buffers: bool | None = None,
    replicated_weight_sharding: bool | None = None,
    offload_weights: bool | None = None,
    continuous_weight_updates: bool = False,
    outfeed_loss: bool = False,
    accumulate_outfeed: bool = False,
    accumulate_outfeed_dtype: Any = None,
    outfeed_mask: Sequence[bool] | None = None,
    reduction_method: Method | str = Method.SUM,
    name: str | None = None,
) -> tf.Operation:
    """Run the stages on `gradient_accumulation_count` micro-batches and update the weights, `repeat_count` times.

    The first stage takes `inputs` and then an infeed's element, and each later one takes the results of the
    one before. The last one's results go to the outfeed and to `optimizer_function`; without that function
    this is inference. The arguments are those of Graphcore's `pipeline`.
    """
    stages, training, serial = computational_stages, optimizer_function is not None, batch_serialization_iterations
    count = _count(gradient_accumulation_count)
    method = Method.parse(reduction_method) if training else Method.SUM
    if pipeline_schedule is None:
        pipeline_schedule = PipelineSchedule.Sequential if serial > 1 else PipelineSchedule.Grouped
    schedule = pipeline_schedule
    _expect("computational_stages", stages, list, tuple)
    if device_mapping is None:
        device_mapping = [0 if serial > 1 else ipu for ipu in range(len(stages))]
    devices = device_mapping
    _expect("pipeline_schedule", schedule, PipelineSchedule)
    _expect("recomputation_mode", recomputation_mode, RecomputationMode, type(None))
    _expect("repeat_count", repeat_count, int, numbers.Integral)
    _expect("infeed_queue", infeed_queue, IPUInfeedQueue, type(None))
    _expect("outfeed_queue", outfeed_queue, IPUOutfeedQueue, type(None))
    _expect("device_mapping", devices, list, tuple)
    if repeat_count < 1 or serial < 1:
        raise ValueError(
            f"repeat_count is {repeat_count} and batch_serialization_iterations {serial}: give at least 1."
        )
    if continuous_weight_updates:
        raise NotImplementedError("The SDK does not implement continuous_weight_updates. Remove it.")
    _check_layout(len(stages), devices, schedule, training, serial, method)
    _check_stage_options("forward_propagation_stages_poplar_options", forward_propagation_stages_poplar_options, stages)
    if training:
        backward = backward_propagation_stages_poplar_options
        _check_stage_options("backward_propagation_stages_poplar_options", backward, stages)
        _expect("weight_update_poplar_options", weight_update_poplar_options, PipelineStageOptions, type(None))
        accumulation.check_state_sharding(offload_weight_update_variables, replicated_optimizer_state_sharding)
    _check_outfeed(outfeed_queue, training, outfeed_loss, outfeed_mask, accumulate_outfeed)

    def traced() -> tf.Operation:
        plan = Plan(
            stages,
            devices,
            count * serial,
            method,
            gradient_accumulation_dtype,
            optimizer_function,
            infeed_queue,
            outfeed_queue,
            outfeed_loss,
            outfeed_mask,
            accumulate_outfeed,
            accumulate_outfeed_dtype,
            outfeed_queue is not None and outfeed_queue._outfeed_mode is IPUOutfeedMode.LAST,
            accumulates_captured=gradient_accumulation_for_captured_grads,
            serial=serial,
            schedule=schedule.name,
            offloading=Offloading(
                offload_weight_update_variables,
                offload_gradient_accumulation_buffers,
                offload_weights,
                replicated_weight_sharding,
                offload_activations,
                serial > 1,
                replicated_optimizer_state_sharding,
            ),
        )
        _declare_recomputation(recomputation_mode, schedule)
        values = [] if inputs is None else [tf.convert_to_tensor(value) for value in arguments.as_list(inputs)]
        with tf.control_dependencies(_declare(count, schedule, devices, training)):
            return pipeline_loop.run(plan, values, repeat_count)

    return program.run(traced)


def _count(count: Any) -> Any:
    """Return the accumulation count as an int, or as a tensor if it is only known at run time."""
    if count is None:
        raise ValueError(
            "gradient_accumulation_count is missing. Give it to pipeline(), or to the optimizer's factory."
        )
    known = tf.get_static_value(count)
    if known is not None and not 0 <= known < 2**31:
        raise ValueError(f"gradient_accumulation_count is {known}: give a positive int32.")
    return tf.cast(count, tf.int32) if known is None else int(known)


def _declare(count: Any, schedule: PipelineSchedule, devices: Sequence[Any], training: bool) -> list[tf.Tensor]:
    """Leave the checks that depend on the system for later. Returns those that must run with the pipeline."""
    markers.declare(highest_ipu=max(0, *map(int, arguments.flattened(devices))))
    ipus = [ALL_DEVICES if isinstance(device, list) else int(device) for device in devices]
    layout: dict[str, Any] = {"schedule": schedule.name, "devices": ipus, "training": training}
    markers.declare(pipeline={"count": None if tf.is_tensor(count) else count, **layout})
    if not tf.is_tensor(count):
        return []

    def problem(value: Any) -> str | None:
        return verdict.count_problem(system.state.configuration, int(value), **layout)

    return [host.fail_internally(problem, count)]


def _declare_recomputation(mode: RecomputationMode | None, schedule: PipelineSchedule) -> None:
    unsupported = {
        PipelineSchedule.Sequential: RecomputationMode.RecomputeThenBackpropagate,
        PipelineSchedule.Interleaved: RecomputationMode.RecomputeAndBackpropagateInterleaved,
    }
    if mode is not None and mode is unsupported.get(schedule):
        message = f"The {schedule.name} schedule does not support recomputation_mode {mode.name}. Leave it at Auto."
        markers.declare(refusal=["UnimplementedError", message])


def _expect(key: str, value: object, *types: type) -> None:
    if not isinstance(value, types):
        raise TypeError(f"{key} must be of type {types[0].__name__}, not {value!r}.")


def _check_layout(
    stages: int, devices: Sequence[Any], schedule: PipelineSchedule, training: bool, serial: int, method: Method
) -> None:
    ipus = arguments.flattened(devices)
    if stages < 2:
        raise ValueError(f"A pipeline needs at least two stages, not {stages}. For one, use loops.repeat.")
    if len(devices) != stages:
        raise ValueError(f"device_mapping has {len(devices)} entries; give one for each of the {stages} stages.")
    if schedule is PipelineSchedule.Interleaved and training and len(set(ipus)) < len(ipus):
        raise NotImplementedError("The Interleaved schedule cannot train two stages on one IPU. Use Grouped.")
    if serial != 1 and method is not Method.SUM:
        raise ValueError(
            "batch_serialization_iterations only works with summed gradients. Use reduction_method SUM, which a "
            "factory asks for if its gradient_dtype is float32."
        )
    if serial > 1 and (schedule is not PipelineSchedule.Sequential or len(set(ipus)) > 1):
        raise NotImplementedError("batch_serialization_iterations needs the Sequential schedule on a single IPU.")


def _check_stage_options(key: str, options: Any, stages: Sequence[Any]) -> None:
    if options is not None:
        _expect(key, options, list, tuple)
        if len(options) != len(stages):
            raise ValueError(f"{key} has {len(options)} entries; give one for each of the {len(stages)} stages.")
        for each in options:
            _expect(f"Each of {key}", each, PipelineStageOptions)


def _check_outfeed(queue: Any, training: bool, loss: bool, mask: Sequence[bool] | None, accumulate: bool) -> None:
    if (loss or mask) and not training:
        raise ValueError("outfeed_loss and outfeed_mask are for training. Pass an optimizer_function, or remove them.")
    if loss and mask:
        raise ValueError("Both outfeed_loss and outfeed_mask are set. Keep one of them.")
    if (loss or accumulate) and queue is None:
        raise ValueError("outfeed_loss and accumulate_outfeed need an outfeed_queue. Pass one.")
    if accumulate and queue._outfeed_mode is not IPUOutfeedMode.ALL:
        raise ValueError("accumulate_outfeed needs an outfeed queue in the mode IPUOutfeedMode.ALL.")
