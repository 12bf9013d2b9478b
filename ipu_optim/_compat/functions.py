"""Tracing functions, and reaching their definitions."""

from __future__ import annotations

import contextlib
import sys
import weakref
from typing import Any, Callable, ContextManager, Mapping, Sequence

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2, function_pb2, node_def_pb2, tensor_pb2
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import context
from tensorflow.python.framework import func_graph, op_def_registry, ops, smart_cond
from tensorflow.python.ops import control_flow_util_v2, resource_variable_ops

from ipu_optim._compat.graphs import root_graph

FunctionDef = function_pb2.FunctionDef
NodeDef = node_def_pb2.NodeDef
NameAttrList = attr_value_pb2.NameAttrList

COLOCATION = "_class"
"""The attribute of a node that names the nodes whose device it shares."""
LOWERING = "_lower_using_switch_merge"
"""The attribute of a loop or a branch that lets TensorFlow take it apart."""
LASTING = "ipu_optim_lasting"
"""Functions whose names start so are shared by programs, and are never removed."""
_COMPILED = "_XlaMustCompile"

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


def graph_around(graph: tf.Graph) -> tf.Graph:
    return graph.outer_graph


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


def define(graph: tf.Graph) -> str:
    """Add a traced graph to the library of the graph around it, and return the function's name."""
    return str(control_flow_util_v2.create_new_tf_function(graph))


def function_def(graph: tf.Graph, name: str) -> Any:
    """Look a function's definition up by name, from `graph` outwards."""
    while graph is not None:
        function = graph._get_function(name)
        if function is not None:
            return getattr(function, "cached_definition", None) or function.definition
        graph = graph.outer_graph if graph.building_function else None
    return context.context().get_function_def(name)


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


def add_function_defs(definitions: Sequence[Any]) -> None:
    """Make functions callable by name from the default graph."""
    graph_def = tf.compat.v1.GraphDef()
    graph_def.library.function.extend(definitions)
    tf.graph_util.import_graph_def(graph_def, name="")
    if root_graph() is None:
        for definition in definitions:
            name = definition.signature.name
            if not context.context().has_function(name):
                context.context().add_function_def(definition)
                if not name.startswith(LASTING):
                    _on_release(name, context.context().remove_function, name)


def release_variables_with(name: str, nodes: Sequence[Any]) -> None:
    """Free the variables of these `VarHandleOp`s along with a function. A session frees its own."""
    if nodes and root_graph() is None:
        _on_release(name, _destroy, [(node.attr["shared_name"].s, node.attr["dtype"].type) for node in nodes])


def _on_release(name: str, callback: Callable[..., None], *args: Any) -> None:
    """Call back once no graph holds the function of this name."""
    weakref.finalize(tf.compat.v1.get_default_graph()._get_function(name), callback, *args).atexit = False


def _destroy(variables: Sequence[tuple[bytes, int]]) -> None:
    with context.eager_mode():
        for name, dtype in variables:
            handle = tf.raw_ops.VarHandleOp(dtype=dtype, shape=None, shared_name=name)
            tf.raw_ops.DestroyResourceOp(resource=handle, ignore_lookup_error=True)


def set_callee(call: tf.Operation, name: str) -> None:
    """Point a call op at another function with the same signature."""
    call._set_attr("f", attr_value_pb2.AttrValue(func=attr_value_pb2.NameAttrList(name=name)))


def op_def(op_type: str) -> Any:
    return op_def_registry.get(op_type)


def set_attributes(node: Any, values: Mapping[str, Any]) -> None:
    """Set a node's attributes from dtypes, lists of dtypes, tensors' protos, functions' names and plain values."""
    fields = {bool: "b", int: "i", bytes: "s", NameAttrList: "func", tensor_pb2.TensorProto: "tensor"}
    for key, value in values.items():
        if isinstance(value, list):
            field = {"list": attr_value_pb2.AttrValue.ListValue(type=[dtype.as_datatype_enum for dtype in value])}
        else:
            field = {"type": value.as_datatype_enum} if isinstance(value, tf.DType) else {fields[type(value)]: value}
        node.attr[key].CopyFrom(attr_value_pb2.AttrValue(**field))


def set_text_attribute(op: tf.Operation, key: str, text: str) -> None:
    op._set_attr(key, attr_value_pb2.AttrValue(s=text.encode()))


def text_attribute_scope(key: str, text: str) -> ContextManager[None]:
    return tf.compat.v1.get_default_graph()._attr_scope({key: attr_value_pb2.AttrValue(s=text.encode())})


def scoped_text_attribute(key: str) -> str | None:
    value = tf.compat.v1.get_default_graph()._attr_scope_map.get(key)
    return None if value is None else str(value.s.decode())


def forget_placement_and_types(node: Any) -> None:
    """Remove what an edit could make untrue: the nodes that it lies beside, and the types that were inferred for it."""
    if COLOCATION in node.attr:
        del node.attr[COLOCATION]
    if hasattr(node, "experimental_type"):
        node.ClearField("experimental_type")


def is_compiled(node: Any) -> bool:
    """Whether a node calls a function with `jit_compile=True`."""
    return _COMPILED in node.attr and bool(node.attr[_COMPILED].b)


def set_uncompiled(node: Any) -> None:
    del node.attr[_COMPILED]


def casts_float16_slowly() -> bool:
    """Whether a cast to float16 and back takes many times as long as an addition, as on 2.6 and no longer on 2.15."""
    return tuple(map(int, tf.__version__.split(".")[:2])) < (2, 15)


def has_xla() -> bool:
    """Whether XLA can compile for the CPU, and ops will run there. Builds for other systems may lack it."""
    return sys.platform == "linux" and not tf.config.list_physical_devices("GPU")


def is_stateful(op_type: str) -> bool:
    definition = op_def_registry.get(op_type)
    return definition is None or bool(definition.is_stateful)


def cond_as_one_op(condition: tf.Tensor, if_true: Callable[[], tf.Tensor], if_false: Callable[[], tf.Tensor]) -> Any:
    """A `tf.cond` that TensorFlow does not take apart, so that the branch that is not taken costs nothing."""
    result = tf.cond(condition, if_true, if_false)
    for tensor in () if tf.executing_eagerly() else result.op.inputs:
        if tensor.op.type in ("If", "StatelessIf"):
            tensor.op._set_attr(LOWERING, attr_value_pb2.AttrValue(b=False))
    return result
