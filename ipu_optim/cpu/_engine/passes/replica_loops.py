"""Moves the nodes that each replica runs into as few loops over the replicas as their order allows."""

from __future__ import annotations

import collections
from typing import Any, Collection, Sequence

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import markers
from ipu_optim.cpu._engine.passes import editing, op_kinds
from ipu_optim.cpu._engine.passes.editing import Editor, node_of


class NeedsCopies(Exception):
    """A variable's handle would differ by replica, and no list can hold handles."""


def item(editor: Editor, values: str, index: str, dtype: tf.DType) -> str:
    return editor.add("TensorListGetItem", [values, index, editor.constant(-1, tf.int32)], element_dtype=dtype)


def gather(editor: Editor, each: Collection[str], lists: Collection[str], replicas: int) -> None:
    """Put the nodes named in `each` into loops. They read their replica's item of a value in `lists`.

    Any other node that refers to one of their values then gets the list of all replicas' values.
    """
    function = editor.function
    constants = {node.name: node for node in function.node_def if node.op == "Const" and not node.input}
    constants = {name: node for name, node in constants.items() if name not in each}
    for members in _rounds(editing.in_order(function), each):
        loop = _Loop(editor, members, constants, lists)
        loop.close(replicas)
        lists = {*lists, *loop.lists}
    editing.drop_unused(function)


def _rounds(nodes: Sequence[Any], each: Collection[str]) -> list[list[Any]]:
    """Group the nodes of `each`. A new group starts where a node needs all replicas to be done with an earlier one."""
    starts: dict[str, int] = {}
    groups, next_feed = collections.defaultdict(list), 0
    for node in nodes:
        sources = [name for name in map(node_of, node.input) if name in starts]
        inside = node.name in each
        start = max((starts[name] + (name in each and not inside) for name in sources), default=0)
        if inside and op_kinds.joins_replicas(node):  # Element k of a feed belongs to replica k mod R.
            start = max(start, next_feed)
            next_feed = start + 1
        starts[node.name] = start
        if inside:
            groups[start].append(node)
    return [groups[start] for start in sorted(groups)]


class _Loop:
    """Carries the replica's index, the values that its nodes take, and a list for each value that others need."""

    def __init__(
        self, outer: Editor, members: Sequence[Any], constants: dict[str, Any], lists: Collection[str]
    ) -> None:
        self._outer, self._members = outer, {node.name: node for node in members}
        self._body = body = outer.edit(_compat.FunctionDef(), None)
        self._inputs: list[tuple[str, tf.DType]] = []
        self._waits: list[str] = []
        self.lists: list[str] = []
        self._index = self._carry(outer.constant(0, tf.int32), tf.int32)
        body.add_result(body.add("AddV2", [self._index, body.constant(1, tf.int32)], T=tf.int32), tf.int32)
        taken: dict[str, str] = {}
        for member in members:
            operands, waits = op_kinds.inputs(member), [name for name in member.input if name.startswith("^")]
            for value, dtype in operands:
                if node_of(value) in self._members or value in taken:
                    continue
                if node_of(value) in constants and markers.kind(constants[node_of(value)]) == markers.INDEX:
                    taken[value] = self._index
                elif node_of(value) in constants:
                    body.function.node_def.append(constants[node_of(value)])
                    taken[value] = value
                else:
                    taken[value] = self._take(value, dtype, value in lists)
            node = body.function.node_def.add()
            node.CopyFrom(member)
            node.input[:] = [taken.get(value, value) for value, _ in operands]
            if markers.kind(node) == markers.INDEX:
                node.op = "Identity"
                node.input.append(self._index)
                node.ClearField("attr")
                _compat.set_attributes(node, {"T": tf.int32})
            node.input.extend(name for name in waits if node_of(name) in self._members)
            self._waits += [name for name in waits if node_of(name) not in self._members]

    def _carry(self, value: str, dtype: tf.DType) -> str:
        self._inputs.append((value, dtype))
        return self._body.add_argument(dtype)

    def _take(self, value: str, dtype: tf.DType, is_list: bool) -> str:
        carried = tf.variant if is_list else dtype
        argument = self._carry(value, carried)
        self._body.add_result(argument, carried)
        return item(self._body, argument, self._index, dtype) if is_list else argument

    def _give(self, value: str, dtype: tf.DType) -> int:
        """Collect a value of the body, and return its list's position among the loop's results."""
        if dtype == tf.resource:
            raise NeedsCopies(value)
        unknown = self._outer.constant(-1, tf.int32)
        empty = self._outer.add("EmptyTensorList", [unknown, unknown], element_dtype=dtype, shape_type=tf.int32)
        longer = self._body.add("TensorListPushBack", [self._carry(empty, tf.variant), value], element_dtype=dtype)
        self._body.add_result(longer, tf.variant)
        return len(self._inputs) - 1

    def close(self, replicas: int) -> None:
        """Put the loop in the place of its nodes."""
        outer, body, function = self._outer, self._body, self._outer.function
        others = [node for node in function.node_def if node.name not in self._members]
        needed = {*(name for node in others for name in node.input), *function.ret.values()}
        needed.update(f"^{name}" for name in function.control_ret.values())
        values = [each for node in self._members.values() for each in op_kinds.outputs(node) if each[0] in needed]
        positions = {value: self._give(value, dtype) for value, dtype in values}
        awaited = [name for name, node in self._members.items() if f"^{name}" in needed or editing.has_effects(node)]
        editing.set_control_results(body.function, awaited)

        condition = outer.edit(_compat.FunctionDef(), None)
        index, *_ = (condition.add_argument(dtype) for _, dtype in self._inputs)
        condition.add_result(
            condition.add("Less", [index, condition.constant(replicas, tf.int32)], T=tf.int32), tf.bool
        )
        inputs, dtypes = zip(*self._inputs)
        op = "While" if any(map(editing.has_effects, self._members.values())) else "StatelessWhile"
        callees = {"cond": _compat.NameAttrList(name=condition.name), "body": _compat.NameAttrList(name=body.name)}
        loop = outer.add(op, [*inputs, *dict.fromkeys(self._waits)], T=list(dtypes), parallel_iterations=1, **callees)
        loop = node_of(loop)
        # Variables may be on a parameter server.
        if any(map(_reads_variables, self._members.values())) or _compat.never_frees_whole_loops():
            function.node_def[-1].attr[_compat.LOWERING].b = True
        else:  # A loop that stays one op runs on one device. TensorFlow prepares it in half the time.
            function.node_def[-1].device = "/device:CPU:0"
        results = {value: f"{loop}:output:{position}" for value, position in positions.items()}
        self.lists = list(results.values())
        outer.redirect({**results, **{f"^{name}": f"^{loop}" for name in awaited}}, others)
        editing.set_control_results(
            function, [loop if n in self._members else n for n in function.control_ret.values()]
        )
        editing.remove(function, self._members)


def _reads_variables(node: Any) -> bool:
    return not op_kinds.joins_replicas(node) and any(dtype == tf.resource for _, dtype in op_kinds.inputs(node))
