"""Graphs, their nesting and their devices."""

from __future__ import annotations

from typing import Any, Callable, Iterator

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model import save_context


def enclosing_graphs() -> Iterator[tf.Graph]:
    """Yield the default graph and then each graph that it is nested in."""
    graph = tf.compat.v1.get_default_graph()
    yield graph
    while graph.building_function:
        graph = graph.outer_graph
        yield graph


def root_graph() -> tf.Graph | None:
    """Return the graph that owns new variables, or None where they are eager."""
    _forget_disabled_eager_mode()
    with tf.init_scope():
        return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def _forget_disabled_eager_mode() -> None:
    """TensorFlow 2.6 keeps eager mode as the outermost context after it is disabled, and `init_scope` enters it."""
    switches = context.context().context_switches.stack
    disabled = context.default_execution_mode == context.GRAPH_MODE and not context.executing_eagerly()
    if disabled and switches and switches[0].enter_context_fn is context.eager_mode:
        del switches[0]


def is_loop_body(graph: tf.Graph) -> bool:
    return type(graph).__name__ == "WhileBodyFuncGraph"


def forget_name_scopes(graph: tf.Graph) -> None:
    """Let name scopes be entered again with no `_1` suffix, as they would be in a new graph."""
    taken = {op.name.lower() for op in graph.get_operations()}
    graph._names_in_use = {name: count for name, count in graph._names_in_use.items() if name in taken}


def compiling_with_xla() -> bool:
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def current_device() -> str:
    return str(context.context().device_name if tf.executing_eagerly() else tf.no_op().device)


def set_device(op: tf.Operation, device: str) -> None:
    op._set_device(device)


def is_eager_tensor(tensor: object) -> bool:
    return isinstance(tensor, ops.EagerTensor)


def override_reduction(strategy: tf.distribute.Strategy, reduce: Callable[[Any, Any], Any]) -> None:
    """Make a strategy reduce each value with `reduce(reduce_op, value)`."""
    strategy.extended._reduce_to = lambda reduce_op, value, *_, **__: reduce(reduce_op, value)


def is_saving_a_model() -> bool:
    """Whether functions are being traced for a SavedModel."""
    return bool(save_context.in_save_context())
