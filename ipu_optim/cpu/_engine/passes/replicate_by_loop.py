"""Rewrites a program for replicas that share their variables, into one whose size does not depend on their number.

A value of which each replica has its own becomes a list. The nodes that compute such values go into loops over the
replicas, and all others run once. The program gives the first replica's results. It keeps its arguments, except that
a stacked variable has one more axis.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import functions, markers
from ipu_optim.cpu._engine.passes import editing, op_kinds, replica_loops
from ipu_optim.cpu._engine.passes.library import Library
from ipu_optim.cpu._engine.passes.replica_variation import ROW_OPS, JointFlow, PerReplica, Plan

_LIST = tf.variant.as_datatype_enum


def run(library: Library, plan: Plan, replicas: int) -> Library | None:
    """There is no result for a program that only `replicate_by_copy` can replicate."""
    results = (False,) * len(library.functions[library.main].signature.output_arg)
    made: dict[str, Any] = {}
    try:
        main = _Function(library, plan, replicas, made).rewritten(results)
    except replica_loops.NeedsCopies:
        return None
    return library.extended(made, main)


class _Function:
    def __init__(self, library: Library, plan: Plan, replicas: int, made: dict[str, Any]) -> None:
        self._library, self._plan, self._replicas, self._made = library, plan, replicas, made
        self._editor = editing.Editor(library.functions[plan.name], None, made)
        self._each = set(plan.nodes)
        self._lists = set(plan.values)

    def rewritten(self, results: PerReplica) -> str:
        """Return the name of a function that takes lists where the plan says, and gives them for these results."""
        function = self._editor.function
        self._let_shared_values_pass()
        self._access_rows()
        for node in self._editor.nodes:
            if node.name in self._plan.joint:
                self._carry_all(node, self._plan.joint[node.name])
            elif markers.kind(node) == markers.SUM:
                self._sum(node)
            elif markers.kind(node) == markers.COUNT:
                node.attr["value"].tensor.int_val[:] = [self._replicas]
            elif markers.is_outfeed(node):  # One op for all, so that no reader or failure leaves part of a round.
                for position, (value, dtype) in list(enumerate(op_kinds.inputs(node)))[1:]:
                    node.input[position] = self._stacked(value, dtype)
                node.op = "QueueEnqueueManyV2"
            elif op_kinds.is_per_process(node):
                for position, (value, dtype) in enumerate(op_kinds.inputs(node)):
                    node.input[position] = self._first(value, dtype)
        for result, is_own in zip(function.signature.output_arg, results):
            convert = self._as_list if is_own else self._first
            function.ret[result.name] = convert(function.ret[result.name], tf.as_dtype(result.type))
            if is_own:
                _retype(result)
        for position, argument in enumerate(function.signature.input_arg):
            if argument.name in self._lists:
                _retype(argument)
                function.arg_attr.pop(position, None)
        replica_loops.gather(self._editor, self._each, self._lists, self._replicas)
        return str(self._editor.name)

    def _let_shared_values_pass(self) -> None:
        """A custom gradient hands its results on together with its operands, of which some may be shared."""
        passed = {
            result: self._editor.after(result, value, dtype, node)
            for node in self._editor.nodes
            if node.op == "IdentityN" and node.name in self._each
            for (value, dtype), (result, _) in zip(op_kinds.inputs(node), op_kinds.outputs(node))
            if result not in self._lists
        }
        if passed:
            self._editor.redirect(passed, self._editor.function.node_def)

    def _access_rows(self) -> None:
        editor = self._editor
        _compat.forget_variable_shapes(editor.function)
        if not self._plan.row_accesses:
            return
        index, renamed = editor.constant(0, tf.int32, name=markers.INDEX_NAME), {}
        for node in (node for node in editor.nodes if node.name in self._plan.row_accesses):
            dtype, node.op = tf.as_dtype(node.attr["dtype"].type), ROW_OPS[node.op]
            node.input.insert(1, index)
            node.ClearField("attr")
            _compat.set_attributes(node, {"dtype": dtype, "Tindices": tf.int32})
            renamed[f"{node.name}:value:0"] = f"{node.name}:output:0"
        editor.redirect(renamed, editor.function.node_def)
        self._lists = {renamed.get(value, value) for value in self._lists}

    def _carry_all(self, node: Any, flow: JointFlow) -> None:
        arguments, results = flow.arguments, flow.results
        operands = list(enumerate(op_kinds.inputs(node)))
        if node.op in functions.BRANCHES:
            node.input[0] = self._first(*operands.pop(0)[1])
        for (position, operand), is_own in zip(operands, arguments):
            if is_own:
                node.input[position] = self._as_list(*operand)
        for key, own in ("Tin", arguments), ("Tout", results), ("T", results):
            if key in node.attr:
                types = node.attr[key].list.type
                types[:] = [_LIST if is_own else dtype for dtype, is_own in zip(types, own)]
        for shape, is_own in zip(
            node.attr["output_shapes"].list.shape if "output_shapes" in node.attr else (), results
        ):
            if is_own:
                shape.Clear()
        node.attr.pop("_output_shapes", None)
        condition = node.attr["cond"].func.name if node.op in functions.LOOPS else None
        for callee in functions.callees(node):
            function = _Function(self._library, flow.callees[callee.name], self._replicas, self._made)
            callee.name = function.rewritten((False,) if callee.name == condition else results)

    def _sum(self, node: Any) -> None:
        editor, ((value, dtype),) = self._editor, op_kinds.inputs(node)
        stacked, size = self._stacked(value, dtype), markers.group_size(node) or self._replicas
        if size == self._replicas:
            total = editor.add("Sum", [stacked, editor.constant(0, tf.int32)], node, T=dtype, Tidx=tf.int32)
        else:
            groups = editor.constant(np.arange(self._replicas) // size, tf.int32)
            sums = editor.add("SegmentSum", [stacked, groups], node, T=dtype, Tindices=tf.int32)
            total = editor.add("Gather", [sums, groups], node, Tparams=dtype, Tindices=tf.int32)
        if markers.is_mean(node):
            total = editor.add("RealDiv", [total, editor.constant(size, dtype)], node, T=dtype)
        if size != self._replicas:
            inputs = [total, editor.constant(-1, tf.int32)]
            total = editor.add("TensorListFromTensor", inputs, element_dtype=dtype, shape_type=tf.int32)
            node.attr["T"].type = _LIST
            node.attr.pop("_output_shapes", None)
        node.input[0] = total

    def _as_list(self, value: str, dtype: tf.DType) -> str:
        if value not in self._lists:
            value = self._editor.add("Identity", [value], T=dtype)
            self._each.add(editing.node_of(value))
            self._lists.add(value)
        return value

    def _first(self, value: str, dtype: tf.DType) -> str:
        if value not in self._lists:
            return value
        return replica_loops.item(self._editor, value, self._editor.constant(0, tf.int32), dtype)

    def _stacked(self, value: str, dtype: tf.DType) -> str:
        inputs = [self._as_list(value, dtype), self._editor.constant(-1, tf.int32)]
        return self._editor.add("TensorListStack", inputs, element_dtype=dtype, num_elements=self._replicas)


def _retype(argument: Any) -> None:
    name = argument.name
    argument.Clear()
    argument.name, argument.type = name, _LIST
