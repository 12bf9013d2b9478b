"""Turning a Python function into a program of the device."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import arguments, functions, markers, program


def compile(computation: Callable[..., Any], inputs: Sequence[Any] | None = None) -> Any:
    """Trace `computation(*inputs)` once.

    Returns:
        A list of its tensors, or its nested structure of tensors, or an op if it returns no tensor.
    """
    if inputs is not None and not isinstance(inputs, (list, tuple)):
        raise TypeError(f"inputs must be a list, not a {type(inputs).__name__}.")
    placed = program.current_ordinal() is not None or program.is_tracing()
    passed = tf.convert_to_tensor if program.is_tracing() else markers.argument
    graph = None if tf.executing_eagerly() or tf.inside_function() else tf.compat.v1.get_default_graph()

    def traced() -> Any:
        outputs = computation(*tf.nest.map_structure(passed, list(inputs or ())))
        if _holds_estimator_spec(outputs):
            raise ValueError("The computation returns an estimator's spec. Leave compile out: IPUEstimator does that.")
        if not (placed or _places_itself() or _does_nothing(outputs)):
            raise RuntimeError("The computation is not on an IPU device. Compile it inside ipu_scope('/device:IPU:0').")
        if graph and any(isinstance(output, tf.Operation) for output in tf.nest.flatten(outputs)):
            outputs = tf.nest.map_structure(lambda output: _read_first(output, graph), outputs)
        listed = [] if outputs is None else arguments.as_list(outputs)
        if any(tf.nest.is_nested(output) for output in listed):
            return outputs
        ops = [output for output in listed if isinstance(output, tf.Operation)]
        with tf.control_dependencies(ops):
            tensors = [tf.identity(output) for output in listed if not isinstance(output, tf.Operation)]
            return tensors or tf.no_op()

    return program.run(traced)


def _read_first(output: Any, graph: tf.Graph) -> Any:
    """In a graph, a variable that is returned beside an op does not wait for it, and has its value from before."""
    if not _compat.is_plain_variable(output):
        return output
    with graph.as_default():
        value = output.read_value()
    return tf.identity(value)


def _does_nothing(outputs: Any) -> bool:
    ops = tf.compat.v1.get_default_graph().get_operations()
    results = [output for output in tf.nest.flatten(outputs) if not isinstance(output, (tf.Operation, type(None)))]
    return not results and all(op.type == "NoOp" for op in ops)


def _holds_estimator_spec(outputs: Any) -> bool:
    is_spec = type(outputs).__name__ in ("EstimatorSpec", "IPUEstimatorSpec")
    return is_spec or (isinstance(outputs, (list, tuple)) and any(map(_holds_estimator_spec, outputs)))


def _places_itself() -> bool:
    """One op on an IPU is enough, even in the body of a loop."""
    graph = tf.compat.v1.get_default_graph()
    nodes = [op.node_def for op in graph.get_operations()]
    for callee in [callee for node in nodes for callee in functions.callees(node)]:
        nodes += [node for function in functions.library(graph, callee.name).values() for node in function.node_def]
    return any("IPU" in node.device for node in nodes) or "ordinal" in markers.facts_in(nodes)
