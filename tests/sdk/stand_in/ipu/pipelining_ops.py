import enum
import inspect

import tensorflow as tf

from ._functions import as_list, call, trace
from .optimizers import GradientAccumulationReductionMethod, _accumulate_then_apply


class PipelineSchedule(enum.IntEnum):
    Grouped = 0
    Interleaved = 1
    Sequential = 2


class OptimizerFunctionOutput:
    def __init__(
        self,
        opt,
        loss,
        compute_gradients_args=None,
        compute_gradients_kwargs=None,
        apply_gradients_args=None,
        apply_gradients_kwargs=None,
    ):
        if not isinstance(opt, tf.compat.v1.train.Optimizer):
            raise TypeError("OptimizerFunctionOutput.opt must be a TensorFlow Optimizer.")
        if not isinstance(loss, tf.Tensor):
            raise TypeError("OptimizerFunctionOutput.loss must be a TensorFlow Tensor.")
        self.opt, self.loss = opt, loss
        self._compute_args, self.compute_gradients_kwargs = compute_gradients_args or (), compute_gradients_kwargs or {}
        self._apply = apply_gradients_args or (), apply_gradients_kwargs or {}


def _getargspec(function):
    """Python 3.11 has dropped `inspect.getargspec`. This raises where that did."""
    if hasattr(inspect, "getargspec"):
        return inspect.getargspec(function)
    spec = inspect.getfullargspec(function)
    if spec.kwonlyargs or spec.annotations:
        raise ValueError("Function has keyword-only parameters or annotations")
    return spec


def _first_stage(function, infeed_queue):
    def stage(*inputs):
        element = infeed_queue._dequeue()
        return function(*inputs, **element) if isinstance(element, dict) else function(*inputs, *as_list(element))

    return stage if infeed_queue else function


def pipeline(
    computational_stages,
    gradient_accumulation_count=None,
    gradient_accumulation_dtype=None,
    *,
    repeat_count=1,
    batch_serialization_iterations=1,
    inputs=None,
    infeed_queue=None,
    outfeed_queue=None,
    optimizer_function=None,
    device_mapping=None,
    pipeline_schedule=None,
    offload_weight_update_variables=None,
    replicated_optimizer_state_sharding=False,
    outfeed_loss=False,
    outfeed_mask=None,
    reduction_method=GradientAccumulationReductionMethod.SUM,
    name=None,
):
    if gradient_accumulation_count is None:
        raise ValueError("gradient_accumulation_count must be specified.")
    if len(computational_stages) < 2:
        raise ValueError("Pipeline requires at least two computational stages.")
    serializes = batch_serialization_iterations > 1
    if device_mapping is None:
        device_mapping = [0 if serializes else number for number in range(len(computational_stages))]
    mapping = list(device_mapping)
    if len(mapping) != len(computational_stages):
        raise ValueError("Each stage must be mapped to an IPU.")
    usual = PipelineSchedule.Sequential if serializes else PipelineSchedule.Grouped
    schedule = usual if pipeline_schedule is None else pipeline_schedule
    if serializes and (schedule is not PipelineSchedule.Sequential or len(set(mapping)) > 1):
        raise NotImplementedError("Batch serialization needs the Sequential schedule, and all stages on one IPU.")
    if not isinstance(schedule, PipelineSchedule):
        raise TypeError("The given pipeline_schedule is not a member of the PipelineSchedule enumeration.")
    if schedule is PipelineSchedule.Interleaved and optimizer_function and len(set(mapping)) < len(mapping):
        raise NotImplementedError("The Interleaved schedule cannot train with several stages on one IPU.")
    if replicated_optimizer_state_sharding and offload_weight_update_variables is False:
        raise ValueError("To use replicated_optimizer_state_sharding, optimizer state must be offloaded.")
    gradient_accumulation_count = tf.cast(tf.convert_to_tensor(gradient_accumulation_count), tf.int32)
    reduction_method = GradientAccumulationReductionMethod.parse(reduction_method)
    if serializes and reduction_method is not GradientAccumulationReductionMethod.SUM:
        raise ValueError("Batch serialization needs the reduction method SUM.")
    stages = [_first_stage(computational_stages[0], infeed_queue), *computational_stages[1:]]

    def enqueue(tensors):
        if not outfeed_queue:
            raise ValueError("The last computational stage has tensor outputs, but there is no outfeed_queue.")
        return outfeed_queue.enqueue(tensors)

    def micro_batch(count, *outputs):
        for number, stage in enumerate(stages):
            outputs = call("PipelineStage", *trace(f"stage_{number}", stage, as_list(outputs)), stage_id=number)
        if not optimizer_function:
            return enqueue(outputs)
        outputs = as_list(outputs)
        result = optimizer_function(*outputs)
        shown = [x for x, hidden in zip(outputs, outfeed_mask or [False] * len(outputs)) if not hidden]
        sent = [enqueue(result.loss if outfeed_loss else shown)] if shown else []
        pairs = result.opt.compute_gradients(result.loss, *result._compute_args, **result.compute_gradients_kwargs)

        def apply(totals):
            _getargspec(type(result.opt).apply_gradients)
            return result.opt.apply_gradients(totals, *result._apply[0], **result._apply[1])

        return [*sent, _accumulate_then_apply(pairs, count, gradient_accumulation_dtype, reduction_method, apply)]

    arguments = [gradient_accumulation_count, *([] if inputs is None else as_list(inputs))]
    details = {"repeats": repeat_count, "mapping": mapping, "schedule": schedule.name, "trains": optimizer_function}
    details.update(shards=replicated_optimizer_state_sharding, serial=batch_serialization_iterations)
    return call("Pipeline", *trace("pipeline", micro_batch, arguments), **details)
