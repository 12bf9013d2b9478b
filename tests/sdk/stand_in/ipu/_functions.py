"""Tracing Python into functions, and the ops that call them."""

import contextlib
from types import SimpleNamespace

import tensorflow as tf
from tensorflow.python.framework import func_graph
from tensorflow.python.ops import control_flow_ops

from ._ops import emit, payload_of


def as_list(values):
    return list(values) if isinstance(values, (list, tuple)) else [values]


@contextlib.contextmanager
def xla_context():
    context = control_flow_ops.XLAControlFlowContext()
    context.Enter()
    try:
        yield
    finally:
        context.Exit()


def trace(name, function, arguments, capture_tensors=False):
    """Return `function` as a graph, and the tensors to call it with.

    Ops that it returns are run. Others are run only if a result needs them, or under tf.function.
    """
    arguments = [tf.convert_to_tensor(argument) for argument in arguments]
    returned_ops = []

    def body(*placeholders):
        result = function(*placeholders)
        returned_ops.extend(x for x in tf.nest.flatten(result) if isinstance(x, tf.Operation))
        return None if returned_ops else result

    automatic = tf.compat.v1.get_default_graph()._add_control_dependencies
    graph = func_graph.func_graph_from_py_func(name, body, arguments, {}, add_control_dependencies=automatic)
    graph.control_outputs.extend(returned_ops)
    for tensor in graph.external_captures:
        if not capture_tensors and tensor.dtype != tf.resource and not hasattr(tensor, "numpy"):
            raise ValueError(
                f"{name} captures {tensor.name}, which is not a resource. Pass it in inputs or the infeed."
            )
    return graph, [*arguments, *graph.external_captures]


def call(kind, graph, inputs, stage_id=-1, **details):
    """Add the op that calls a traced function. Return what the function returned, or the op if that was nothing."""
    op = emit(kind, inputs, graph.outputs, SimpleNamespace(graph=graph, **details), stage_id=stage_id)
    if not graph.outputs:
        return op
    outputs = []
    for outer, inner in zip(op.outputs, graph.outputs):
        while inner.op.type == "Identity":
            inner = inner.op.inputs[0]
        # As in the SDK, a constant result is rebuilt outside, and then no longer depends on the call.
        outputs.append(tf.constant(tf.get_static_value(inner)) if inner.op.type == "Const" else outer)
    return func_graph.pack_sequence_as(graph.structured_outputs, outputs)


def outlined_function(func=None, unique_sharding=False, keep_input_layouts=None, name=None):
    def decorate(function):
        return lambda *arguments: call("Function", *trace("function", function, arguments, capture_tensors=True))

    return decorate(func) if func else decorate


@tf.RegisterGradient("PipelineStage")
def _backward_stage(op, *incoming):
    """Differentiate a stage inside its own graph. The device runs it again from its inputs, with these fed."""
    graph = payload_of(op).graph
    pairs = [(y, tf.convert_to_tensor(dy)) for y, dy in zip(graph.outputs, incoming) if dy is not None]
    pairs = [(y, dy) for y, dy in pairs if y.dtype.is_floating]
    with graph.as_default():
        seeds = [tf.compat.v1.placeholder(y.dtype, y.shape) for y, _ in pairs]
        gradients = tf.gradients([y for y, _ in pairs], graph.inputs, seeds)
        results = [tf.convert_to_tensor(gradient) for gradient in gradients if gradient is not None]
    details = SimpleNamespace(graph=graph, forward=op, seeds=seeds, results=results)
    with tf.control_dependencies([op]):
        stage = emit(
            "PipelineStageBackward", [dy for _, dy in pairs], results, details, stage_id=op.get_attr("stage_id")
        )
    outputs = iter(stage.outputs)
    return [None if gradient is None else next(outputs) for gradient in gradients]


def called_by(op):
    """Return the graphs of the functions that an op calls."""
    if op.type in ("Pipeline", "PipelineStage", "PipelineStageBackward", "ResourceUpdate", "Function", "Repeat"):
        return [payload_of(op).graph]
    names = [op.get_attr(attribute.name).name for attribute in op.op_def.attr if attribute.type == "func"]
    return [op.graph._get_function(name).graph for name in names]


def live_ops(graph, results=None):
    """Return the ops that a function runs, in an order that only their dependencies decide."""
    wanted = [*(x.op for x in graph.outputs), *graph.control_outputs] if results is None else [x.op for x in results]
    ordered, seen, stack = [], set(), [(op, False) for op in wanted]
    while stack:
        op, ready = stack.pop()
        if ready:
            ordered.append(op)
        elif op.name not in seen:
            seen.add(op.name)
            stack += [(op, True), *((before, False) for before in (*(x.op for x in op.inputs), *op.control_inputs))]
    return ordered


def all_ops(graph, results=None):
    """Yield the ops that a function runs, with those of the functions that it calls."""
    for op in live_ops(graph, results):
        yield op
        for called in called_by(op):
            yield from all_ops(called, payload_of(op).results if op.type == "PipelineStageBackward" else None)
