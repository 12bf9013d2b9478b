"""Builds ops for where they will run: Graphcore's compiler, the host beside an SDK, or the fallback."""

from __future__ import annotations

import importlib
import re
import warnings
from typing import Any, Callable, Iterable, NamedTuple

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.backend import SDK, api, choice, overflow_was_exposed
from ipu_optim.errors import IpuWarning


class Accumulation(NamedTuple):
    """How the gradients that reach `apply_gradients` were accumulated. None stands for unknown."""

    count: Any
    method: str | None


def building_for_sdk() -> bool:
    """Whether the ops that are being built go to Graphcore's compiler. The SDK's ops have no kernels for the host."""
    if not choice().is_sdk:
        return False
    if _compat.compiling_with_xla() or "IPU" in _compat.current_device():
        return True
    with tf.init_scope():  # A tf.function does not pass the device that it is called on to its ops.
        return "IPU" in _compat.current_device()


def on_host() -> bool:
    """Whether the ops that are being built run on the host although the SDK is in use."""
    return choice().is_sdk and not building_for_sdk()


def strategy_device(strategy: Any) -> str | None:
    """Return the IPU that holds the variables of one of Graphcore's strategies, and None for any other."""
    graphcores = choice().is_sdk and any(cls.__module__.startswith(SDK) for cls in type(strategy).__mro__)
    return strategy.extended.non_slot_devices(None) if graphcores else None


def require_visible_overflow() -> None:
    """Warn if the program that is being traced runs where float16 overflow cannot be seen."""
    message = (
        "A dynamic loss scale needs to see overflow, but {}. "
        "Call ipu_optim.expose_overflow(config) on the IPUConfig before building the program."
    ).format
    reason = "this IPU saturates float16 or stops at it"
    if not choice().is_sdk:
        _engine().markers.declare(warn_if_overflow_is_hidden=message(reason))
        return
    if on_host():
        return
    try:
        behaviour = api().config.get_ipu_config()[0].floating_point_behaviour
        visible = behaviour.nanoo and not (behaviour.oflo or behaviour.inv)
    except RuntimeError:
        visible, reason = overflow_was_exposed(), "the IPU is not configured yet, and by default it saturates float16"
    if not visible:
        warnings.warn(message(reason), IpuWarning, stacklevel=2)


def enclosing_accumulation() -> Accumulation | None:
    """Describe the pipeline or accumulation wrapper whose weight update is being traced, if there is one."""
    if not choice().is_sdk:
        found = _engine().accumulation.current()
        return Accumulation(found[0], found[1].name) if found else None
    graphs = [graph for graph in _compat.enclosing_graphs() if graph.building_function]
    marks = [op for graph in graphs for op in graph.get_operations() if op.type == "GradientAccumulationCount"]
    if not marks:
        return None
    count, method = _sdk_accumulation_arguments()
    return Accumulation(marks[0].inputs[0] if count is None else int(count), getattr(method, "name", None))


def _sdk_accumulation_arguments() -> tuple[Any, Any]:
    """Return the count, if it is a constant, and the reduction method that the SDK was called with.

    It tells an optimizer neither, and in the update's graph the count is only a placeholder. So they are read
    from the call stack. Where that fails, the count is still checked on the device.
    """
    for frame in _compat.callers(rf"{re.escape(SDK)}\b.*"):
        names = frame.f_locals
        if frame.f_code.co_name == "pipeline":
            return tf.get_static_value(names.get("gradient_accumulation_count")), names.get("reduction_method")
        wrapper = getattr(names.get("self"), "__dict__", {})
        if "_reduction_method" in wrapper:
            return tf.get_static_value(wrapper.get("_num_mini_batches")), wrapper["_reduction_method"]
    return None, None


def as_gradient(value: Any) -> Any:
    """Return an output of the last stage in a form that a pipeline accumulates. Call it after taking gradients.

    Graphcore's compiler puts an accumulator in the stage that feeds it, and allows a variable's accumulator
    only in a backward stage. So the value is made to depend on the last one, by a select between two equal
    operands, which a later pass removes.
    """
    if not choice().is_sdk:
        return value
    stages = [op for op in tf.compat.v1.get_default_graph().get_operations() if op.type == "PipelineStageBackward"]
    if not stages:
        return value
    last = max(stages, key=lambda op: op.get_attr("stage_id"))
    outputs = [x for x in last.outputs if x.dtype.is_floating and x.shape.num_elements()]
    return tf.where(tf.reduce_all([tf.math.is_finite(tf.reshape(x, [-1])[0]) for x in outputs]), value, value)


def only_if(condition: Any, action: Callable[[], Any], inputs: Iterable[Any]) -> Any:
    """Return an op after which `action` has changed variables only if `condition` holds.

    `inputs` are the tensors that it captures, among them the handles of those variables.

    An IPU runs the action regardless, and then selects between old and new values. A branch there would hold
    copies of all weights and state at once, and keep the compiler from offloading or sharding them piece by piece.
    """
    if not building_for_sdk():
        return tf.cond(condition, action, lambda: tf.constant(False))
    specs = [(handle, _compat.variable_spec(handle)) for handle in inputs]
    before = [(h, tf.raw_ops.ReadVariableOp(resource=h, dtype=spec.dtype)) for h, spec in specs if spec is not None]
    with tf.control_dependencies([old for _, old in before]):
        done = action()
    restored = []
    for handle, old in before:
        with tf.control_dependencies([done]):
            new = tf.raw_ops.ReadVariableOp(resource=handle, dtype=old.dtype)
        keep = condition
        if new.dtype.is_floating and new.shape.rank:
            # An op goes to the IPU of its first operand. With the bare condition there, all state would go to one.
            keep = tf.logical_and(tf.logical_or(tf.equal(new, new), tf.math.is_nan(new)), condition)
        restored.append(tf.raw_ops.AssignVariableOp(resource=handle, value=tf.where(keep, new, old)))
    return tf.group(restored)


def report(condition: Any, message: str, value: Any) -> Any:
    """Return an op that tells the host `message` and `value` whenever `condition` holds, on all replicas alike."""

    def tell() -> Any:
        if not choice().is_sdk:
            told = _engine().host.warn(message, value)
        else:
            told = api().internal_ops.print_tensor(value, name=message) if device else tf.print(f"{message}:", value)
        with tf.control_dependencies([told]):
            return tf.identity(True)

    device = building_for_sdk()
    return tf.cond(assume_equal_across_replicas(condition) if device else condition, tell, lambda: tf.constant(False))


def outlined(function: Callable[..., Any]) -> Callable[..., Any]:
    return function if on_host() else api().outlined_function(function, unique_sharding=True)


def assume_equal_across_replicas(tensor: Any) -> Any:
    return tensor if on_host() else api().cross_replica_ops.assume_equal_across_replicas(tensor)


def _engine() -> Any:
    return importlib.import_module("ipu_optim.cpu._engine")
