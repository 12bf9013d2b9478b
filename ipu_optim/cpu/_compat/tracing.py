"""Tracing a program as Graphcore's TensorFlow would: AutoGraph, names, devices and iterators."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Callable, ContextManager

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.saved_model import save_context


def graph_around(graph: tf.Graph) -> tf.Graph:
    return graph.outer_graph


def loop_counter(body: tf.Graph) -> tf.Tensor:
    """Return the count of iterations that TensorFlow gives the body of each loop as its first argument."""
    return next(op for op in body.get_operations() if op.type == "Placeholder").outputs[0]


def set_constant(constant: tf.Tensor, value: Any) -> None:
    """Change a constant in a graph that is still being traced."""
    constant.op._set_attr("value", tf.compat.v1.AttrValue(tensor=tf.make_tensor_proto(value, constant.dtype)))


def explicit_graph() -> ContextManager[Any]:
    """Let the functions that are traced inside create their variables in the default graph, if that is in use.

    Under a bare `graph_mode()` no graph was entered, so `tf.init_scope` would leave a function for eager mode.
    """
    if tf.executing_eagerly() or tf.inside_function():
        return contextlib.nullcontext()
    return tf.compat.v1.get_default_graph().as_default()


def is_plain_variable(value: Any) -> bool:
    """Whether this is a variable, and not the result of an assignment, which is read after it."""
    return isinstance(value, tf.Variable) and not isinstance(value, resource_variable_ops._UnreadVariable)


def python_function_of(function: Any) -> Callable[..., Any]:
    """Return the body of a `tf.function`, which AutoGraph converts if it would have done so there."""
    if not function._autograph:
        return function.python_function
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return autograph.convert(recursive=True, user_requested=True, conversion_ctx=enabled)(function.python_function)


def converted_like_caller(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that AutoGraph converts if it is converting the code around this call."""
    return autograph.tf_convert(function, ag_ctx.control_status_ctx(), convert_by_default=False)


def autograph_enabled() -> ContextManager[Any]:
    """Have AutoGraph convert what asks whether its caller was converted, such as the `call` of a Keras 2 layer."""
    return ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)


def line_before_autograph(path: str, number: int) -> tuple[str, int]:
    """Map a line of converted code back. TensorFlow does so only while the function that was converted is running."""
    if "__autograph_generated_file" in path or os.path.basename(path).startswith("tmp"):
        for factories in list(autograph._TRANSPILER._cache._cache.values()):
            for factory in factories.values():
                origin = factory.source_map.get((path, number))
                if origin:
                    return origin.loc.filename, origin.loc.lineno
    return path, number


def forget_name_scopes(graph: tf.Graph) -> None:
    """Let name scopes be entered again with no `_1` suffix, as they would be in a new graph."""
    taken = {op.name.lower() for op in graph.get_operations()}
    graph._names_in_use = {name: count for name, count in graph._names_in_use.items() if name in taken}


def set_device(op: tf.Operation, device: str) -> None:
    op._set_device(device)


def override_reduction(strategy: tf.distribute.Strategy, reduce: Callable[[Any, Any], Any]) -> None:
    """Make a strategy reduce each value with `reduce(reduce_op, value)`."""
    strategy.extended._reduce_to = lambda reduce_op, value, *_, **__: reduce(reduce_op, value)


def is_saving_a_model() -> bool:
    """Whether functions are being traced for a SavedModel."""
    return bool(save_context.in_save_context())


def restart_iterator(iterator: Any, dataset: tf.data.Dataset) -> Any:
    """Point an iterator at the start of a dataset, keeping the handle that traced programs hold."""
    return tf.raw_ops.MakeIterator(dataset=dataset._variant_tensor, iterator=iterator._iterator_resource)


def next_as_optional(iterator: Any) -> tf.experimental.Optional:
    """Like `get_next_as_optional`, without the colocation that a function cannot resolve in graph mode."""
    specs = tf.nest.flatten(iterator.element_spec)
    element = tf.raw_ops.IteratorGetNextAsOptional(
        iterator=iterator._iterator_resource,
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
    )
    return tf.OptionalSpec(iterator.element_spec)._from_components([element])
