"""Reading and editing the definitions of traced functions, and of their ops."""

from __future__ import annotations

import sys
import weakref
from typing import Any, Callable, ContextManager, Mapping, Sequence

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2, function_pb2, node_def_pb2, tensor_pb2
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry
from tensorflow.python.ops import control_flow_util_v2

from ipu_optim._compat.graphs import root_graph

FunctionDef = function_pb2.FunctionDef
NodeDef = node_def_pb2.NodeDef
NameAttrList = attr_value_pb2.NameAttrList

COLOCATION = "_class"
"""The attribute of a node that names the nodes whose device it shares."""
LASTING = "ipu_optim_lasting"
"""Functions whose names start so are shared by programs, and are never removed."""
_COMPILED = "_XlaMustCompile"

_function_ops: dict[str, Any] = {}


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
    return op_def_registry.get(op_type) or _function_ops.get(op_type)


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


def forget_variable_shapes(function: Any) -> None:
    """Let a function take variables of other shapes than those that it was traced with."""
    for argument in (*function.signature.input_arg, *function.signature.output_arg):
        argument.ClearField("handle_data")


def is_compiled(node: Any) -> bool:
    """Whether a node calls a function with `jit_compile=True`."""
    return _COMPILED in node.attr and bool(node.attr[_COMPILED].b)


def set_uncompiled(node: Any) -> None:
    del node.attr[_COMPILED]


def casts_float16_slowly() -> bool:
    """Whether a cast to float16 and back takes many times as long as an addition, as on 2.6 and no longer on 2.15."""
    return tuple(map(int, tf.__version__.split(".")[:2])) < (2, 15)


def never_frees_whole_loops() -> bool:
    """Whether a loop that runs as one op would keep its functions until the process ends. A session frees its own."""
    return tf.__version__.startswith("2.6.") and root_graph() is None


def has_xla() -> bool:
    """Whether XLA can compile for the CPU, and ops will run there. Builds for other systems may lack it."""
    return sys.platform == "linux" and not tf.config.list_physical_devices("GPU")


def is_stateful(op_type: str) -> bool:
    definition = op_def(op_type)
    return definition is None or bool(definition.is_stateful)


def as_op(function: Any) -> None:
    """Let nodes name a function as their op. They all share one copy of it, which TensorFlow prepares once."""
    function.attr["_noinline"].b = function.attr["_nospecialize"].b = True
    _function_ops[function.signature.name] = function.signature
