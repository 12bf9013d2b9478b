"""Variables, their handles and their creation."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager, Iterable, Iterator, Sequence

import tensorflow as tf
from tensorflow.python.framework import ops
from tensorflow.python.ops import resource_variable_ops

from ipu_optim._compat.distribute import primary
from ipu_optim._compat.graphs import is_eager_tensor


def without_keras(value: Any) -> Any:
    """Return the `tf.Variable` inside a Keras variable, and anything else as it is."""
    if type(value).__name__ == "AutoCastVariable":  # Keras 2, which reads it in the layer's dtype.
        return value._variable
    if type(value).__module__.startswith("keras.") and isinstance(getattr(value, "_value", None), tf.Variable):
        return value._value
    return value


def is_resource_variable(variable: object) -> bool:
    return isinstance(variable, tf.Variable) and resource_variable_ops.is_resource_variable(variable)


def graph_of(variable: tf.Variable) -> tf.Graph | None:
    """Return the graph that owns a variable, or None if it is eager."""
    return None if is_eager_tensor(variable.handle) else variable.graph


def variables_read_by(graph: tf.Graph) -> list[tuple[tf.Variable, tf.Tensor]]:
    """Return the variables that a function's graph reads, in order of first use, with their handles there."""
    watched = {}
    for variable in graph._watched_variables:
        for component in getattr(variable, "values", (variable,)):  # A mirrored variable has several.
            watched[id(component.handle)] = variable
    return [(watched[id(outer)], inner) for outer, inner in graph.captures if id(outer) in watched]


def variable_spec(handle: tf.Tensor) -> tf.TensorSpec | None:
    """Return what the variable behind a tensor holds, or None if it is not a variable's handle."""
    if handle.dtype != tf.resource or (not is_eager_tensor(handle) and "Queue" in handle.op.type):
        return None
    data = resource_variable_ops.get_eager_safe_handle_data(handle)
    if data is None or len(data.shape_and_type) != 1:
        return None
    return tf.TensorSpec(tf.TensorShape(data.shape_and_type[0].shape), data.shape_and_type[0].dtype)


@contextlib.contextmanager
def sole_variable_creator(creator: Callable[..., tf.Variable]) -> Iterator[None]:
    """Hide any distribution strategy and `tf.function`, and create variables through `creator` alone.

    A strategy makes stock optimizers sum their gradients over replicas, and `tf.function` traces
    everything a second time once it has seen a new variable.
    """
    with tf.init_scope():
        graphs = {tf.compat.v1.get_default_graph()}
    graphs.add(tf.compat.v1.get_default_graph())
    saved = [(graph, graph._variable_creator_stack, graph._distribution_strategy_stack) for graph in graphs]
    for graph in graphs:
        graph._variable_creator_stack, graph._distribution_strategy_stack = [(100, creator)], []
    try:
        yield
    finally:
        for graph, creators, strategies in saved:
            graph._variable_creator_stack, graph._distribution_strategy_stack = creators, strategies


def read_values(variables: Sequence[Any], session: Any = None) -> list[Any]:
    """Return the values of variables as arrays: eagerly, or through a session, which may be the default one."""
    session = _session_for(session)
    if session:
        return session.run([without_keras(variable) for variable in variables])
    return [variable.numpy() for variable in variables]


def load_values(variables: Sequence[Any], values: Iterable[Any], session: Any = None) -> None:
    session = _session_for(session)
    if session:  # Feeding the initializers adds no op, so this works in a finalized graph.
        initializers = [without_keras(variable).initializer for variable in variables]
        session.run(initializers, {op.inputs[1]: value for op, value in zip(initializers, values)})
    else:
        for variable, value in zip(variables, values):
            variable.assign(value)


def _session_for(session: Any) -> Any:
    session = session or tf.compat.v1.get_default_session()
    if session is None and not tf.executing_eagerly():
        raise ValueError("Variables in a graph have values only in a session. Pass one.")
    return session


def colocated(tensor: Any) -> ContextManager[None]:
    """Place ops beside a tensor. The public `colocate_with` does the same, but logs that it is deprecated."""
    return ops.colocate_with(tensor)


def unwrap(value: Any) -> Any:
    """Return the plain `tf.Variable` behind a Keras variable or a mirrored one, and anything else as it is."""
    return primary(without_keras(value))


def is_variable(value: Any) -> bool:
    return isinstance(unwrap(value), tf.Variable)


def alias(variable: tf.Variable, name: str | None = None, cls: type | None = None) -> tf.Variable:
    """Return a second object for the same storage, under another name or of another class."""
    other: Any = object.__new__(cls or type(variable))
    vars(other).update({key: value for key, value in vars(variable).items() if not key.startswith("_self_")})
    if name:
        other._handle_name = f"{name}:0"
    return other


def on_the_host(value: Any, name: str) -> tf.Variable:
    """Create a plain variable on the CPU, in no collection, whatever strategy or function is in scope."""

    def create(next_creator: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
        return next_creator(**{**kwargs, "collections": []})

    with tf.init_scope(), sole_variable_creator(create), tf.device("/device:CPU:0"), tf.name_scope(""):
        return alias(tf.Variable(value, trainable=False), name)
