"""Tracing code again in a new graph, though its closures hold tensors and variables of graphs that were left."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Collection, Iterator

import tensorflow as tf
from tensorflow.python.framework import func_graph
from tensorflow.python.ops import gen_math_ops

from ipu_optim._compat.functions import captured, placeholders
from ipu_optim._compat.graphs import is_eager_tensor


class Transplanter:
    """Gives a function that is being traced a copy of each op of the `old` graphs that it uses.

    A variable of an old graph is made anew, at its first value. `feed` makes a variable for a placeholder.
    If it `widens`, casts to float16 go to float32, so that code which was written for float16 weights takes those.
    """

    def __init__(self, old: Collection[tf.Graph], feed: Callable[[tf.Tensor], tf.Variable], *, widens: bool) -> None:
        self._old, self._feed, self._widens = old, feed, widens
        self._copies: dict[tuple[tf.Graph, tf.Operation], tf.Operation] = {}
        self._variables: dict[tf.Operation, tf.Variable] = {}
        keys = tf.compat.v1.GraphKeys.GLOBAL_VARIABLES, tf.compat.v1.GraphKeys.LOCAL_VARIABLES
        listed = [v for graph in old if not graph.building_function for key in keys for v in graph.get_collection(key)]
        self._originals = {variable.op: variable for variable in listed}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        capture, cast = func_graph.FuncGraph.capture, gen_math_ops.cast

        def capture_a_copy(graph: tf.Graph, tensor: Any, *args: Any, **kwargs: Any) -> Any:
            return capture(graph, self._copy(tensor, graph), *args, **kwargs)

        def cast_widely(x: Any, DstT: Any, *args: Any, **kwargs: Any) -> Any:
            return cast(x, tf.float32 if DstT == tf.float16 else DstT, *args, **kwargs)

        # These are undone again, since a frame of ours would hide who has asked for an op from the compile check.
        func_graph.FuncGraph.capture = capture_a_copy
        gen_math_ops.cast = cast_widely if self._widens else cast
        try:
            yield
        finally:
            func_graph.FuncGraph.capture, gen_math_ops.cast = capture, cast

    def variable(self, op: tf.Operation) -> tf.Variable:
        """Return what stands for an old graph's variable or placeholder."""
        if op not in self._variables:
            with tf.init_scope(), tf.compat.v1.get_default_graph().name_scope(None):
                original = self._originals.get(op)
                if original is None:
                    self._variables[op] = self._feed(op.outputs[0])
                else:
                    first = self._copy(original.initial_value, tf.compat.v1.get_default_graph())
                    self._variables[op] = tf.Variable(first, trainable=False, name=op.name)
        return self._variables[op]

    def is_old(self, tensor: Any) -> bool:
        return not is_eager_tensor(tensor) and tensor.graph in self._old

    def _copy(self, tensor: tf.Tensor, graph: tf.Graph) -> tf.Tensor:
        if not self.is_old(tensor):
            return tensor
        op = tensor.op
        if tensor.graph.building_function and op.type in ("Placeholder", "Const"):
            for inner, outer in zip(placeholders(tensor.graph), captured(tensor.graph)):
                if inner is tensor:
                    return self._copy(outer, graph)
        if op.type == "VarHandleOp":
            return self.variable(op).handle
        with graph.as_default(), tf.control_dependencies(None):
            if op.type in ("Placeholder", "VariableV2") or op.type.startswith(("IteratorGetNext", "QueueDequeue")):
                return self.variable(op).read_value()
            if (graph, op) not in self._copies:
                inputs = [self._copy(each, graph) for each in op.inputs]
                attributes = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
                for value in attributes.values():
                    for function in filter(lambda each: each.name, (value.func, *value.list.func)):
                        _add_function(graph, op.graph._get_function(function.name))
                dtypes = [each.dtype for each in op.outputs]
                self._copies[graph, op] = graph._create_op_internal(op.type, inputs, dtypes, attrs=attributes)
        copy = self._copies[graph, op].outputs[tensor.value_index]
        copy.set_shape(tensor.shape)
        return copy


def _add_function(graph: Any, function: Any) -> None:
    if hasattr(function, "add_to_graph"):
        function.add_to_graph(graph)
    else:
        graph._add_function_recursive(function)
