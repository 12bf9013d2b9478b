"""Graphs, their nesting and their devices."""

from __future__ import annotations

from typing import Iterator

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util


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


def compiling_with_xla() -> bool:
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def current_device() -> str:
    return str(context.context().device_name if tf.executing_eagerly() else tf.no_op().device)


def is_eager_tensor(tensor: object) -> bool:
    return isinstance(tensor, ops.EagerTensor)


def reopen(graph: tf.Graph) -> None:
    """Allow new ops in a graph that a `MonitoredSession` has finalized."""
    graph._unsafe_unfinalize()


def keep_alive(resource: object) -> None:
    """Let an object last as long as the functions that are being traced. They themselves hold only its handle."""
    for graph in enclosing_graphs():
        if graph.building_function:
            graph._ipu_optim_resources = [*getattr(graph, "_ipu_optim_resources", ()), resource]
