"""Tracing functions, and reaching their definitions."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.framework import func_graph, ops, smart_cond

LOWERING = "_lower_using_switch_merge"
"""The attribute of a loop or a branch that lets TensorFlow take it apart."""

# AutoGraph leaves Graphcore's modules alone, and so the stages that they call. Ours must act alike.
autograph_config.CONVERSION_RULES = (
    autograph_config.DoNotConvert("ipu_optim"),
    *autograph_config.CONVERSION_RULES,
)


def trace(name: str, function: Callable[..., Any], specs: Sequence[tf.TensorSpec] = ()) -> tf.Graph:
    """Trace `function` exactly once into a graph of its own, which may create variables."""
    return func_graph.func_graph_from_py_func(
        f"{name}_{ops.uid()}", function, None, None, signature=list(specs), add_control_dependencies=True
    )


def captured(graph: tf.Graph) -> list[tf.Tensor]:
    """Return the tensors from outside that a function's graph uses. They are its last arguments."""
    return list(graph.external_captures)


def placeholders(graph: tf.Graph) -> list[tf.Tensor]:
    """Return what stands for each of `captured(graph)` inside the graph."""
    return list(graph.internal_captures)


def function_graph(graph: tf.Graph, name: str) -> Any:
    """Return the graph that a function was traced to, whose ops know their shapes. An imported function has none."""
    while graph is not None:
        function = graph._get_function(name)
        if function is not None:
            return getattr(function, "graph", None)
        graph = graph.outer_graph if graph.building_function else None
    return None


def function_ops(graph: tf.Graph, name: str) -> list[tf.Operation]:
    traced = function_graph(graph, name)
    return [] if traced is None else list(traced.get_operations())


def constant_value(tensor: tf.Tensor) -> Any:
    """Like `tf.get_static_value`, but through any op that has no state."""
    return smart_cond.smart_constant_value(tensor)


def cond_as_one_op(condition: tf.Tensor, if_true: Callable[[], tf.Tensor], if_false: Callable[[], tf.Tensor]) -> Any:
    """A `tf.cond` that TensorFlow does not take apart, so that the branch that is not taken costs nothing."""
    result = tf.cond(condition, if_true, if_false)
    for tensor in () if tf.executing_eagerly() else result.op.inputs:
        if tensor.op.type in ("If", "StatelessIf"):
            tensor.op._set_attr(LOWERING, attr_value_pb2.AttrValue(b=False))
    return result


def function_call_point() -> tuple[type, str]:
    """Return the class and the method that each call of a `tf.function` comes to, once that is traced."""
    return type(tf.function(lambda: None, autograph=False).get_concrete_function()), "_call_flat"
