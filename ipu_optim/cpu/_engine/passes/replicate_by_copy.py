"""Rewrites a function so that several replicas run it together, in one graph, each with variables of its own.

The new function takes each replica's arguments in turn, and returns each replica's results in turn. Plain
nodes are copied once per replica. Control flow in which replicas meet, at a feed or a sum, stays one node
that carries all of them. Nothing waits on another thread, so a run is deterministic and cannot deadlock.

An op that talks to other processes runs once, on the first replica's inputs, and all replicas get its results.
"""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._compat import COLOCATION, LOWERING, FunctionDef, NodeDef
from ipu_optim.cpu._engine import functions, markers, system
from ipu_optim.cpu._engine.passes import op_kinds
from ipu_optim.cpu._engine.passes.library import Contains, Library

_PER_VALUE_ATTRS = ("T", "Tin", "Tout", "output_shapes")


def _is_seeded(node: Any) -> bool:
    """Whether this is a random op that repeats itself. Only two seeds of 0 ask TensorFlow for a fresh stream."""
    return functions.is_random(node) and bool(node.attr["seed"].i or node.attr["seed2"].i)


def _is_local(node: Any) -> bool:
    """Whether each replica needs a version of its own."""
    return markers.kind(node) in (markers.INDEX, markers.COUNT) or functions.is_random(node) or node.op == "VarHandleOp"


def run(library: Library, replicas: int) -> Library:
    """Return the program of all replicas, which gives only the first one's results."""
    copier = _Copier(library, replicas)
    main = copier.merged(library.main, one_result=True)
    return library.extended(copier.definitions, main)


class _Copier:
    def __init__(self, library: Library, replicas: int) -> None:
        self._library, self._replicas = library.functions, range(replicas)
        self._joins, self._is_local = Contains(library, op_kinds.joins_replicas), Contains(library, _is_local)
        self._made: dict[tuple[Any, ...], Any] = {}

    @property
    def definitions(self) -> dict[str, Any]:
        return {function.signature.name: function for function in self._made.values()}

    def merged(self, name: str, one_result: bool = False) -> str:
        """Return the name of the function for all replicas. With `one_result` it returns only the first's."""
        key = (name, "merged", one_result)
        if key not in self._made:
            self._made[key] = self._merge(self._library[name], one_result)
        return str(self._made[key].signature.name)

    def _merge(self, source: Any, one_result: bool) -> Any:
        new = FunctionDef()
        new.signature.name, new.signature.is_stateful = system.unique_name("all_replicas"), True
        nodes = {node.name: node for node in source.node_def}
        shared = {name for name, node in nodes.items() if self._joins(node) and not op_kinds.joins_replicas(node)}
        single = {name for name, node in nodes.items() if op_kinds.runs_once(node)}

        def rename(reference: str, replica: int) -> str:
            name, *port = reference.lstrip("^").split(":")
            mark = "^" if reference.startswith("^") else ""
            if name in shared:
                if port:
                    attr = nodes[name].attr["T" if nodes[name].op in functions.LOOPS else "Tout"]
                    port[1] = str(replica * len(attr.list.type) + int(port[1]))
                return mark + ":".join([f"all_{name}", *port])
            if mark and name in nodes and nodes[name].op in op_kinds.FEEDS:  # Wait until every replica had its turn.
                replica = self._replicas[-1]
            return mark + ":".join([f"r{0 if name in single else replica}_{name}", *port])

        for replica in self._replicas:
            for argument in source.signature.input_arg:
                new.signature.input_arg.append(argument)
                new.signature.input_arg[-1].name = rename(argument.name, replica)
            for result in source.signature.output_arg if replica == 0 or not one_result else ():
                new.signature.output_arg.append(result)
                new.signature.output_arg[-1].name = f"r{replica}_{result.name}"
                new.ret[f"r{replica}_{result.name}"] = rename(source.ret[result.name], replica)
        for name, node in nodes.items():
            if name in shared:
                new.node_def.append(self._share(node, rename))
            elif markers.is_outfeed(node):
                new.node_def.extend(_enqueue_together(self._copy(node, rename)))
            else:
                new.node_def.extend(self._copy(node, rename)[: 1 if name in single else None])
        for name in source.control_ret.values():
            for target in dict.fromkeys(rename(name, replica) for replica in self._replicas):
                new.signature.control_output.append(target)
                new.control_ret[target] = target
        return new

    def _share(self, node: Any, rename: Callable[[str, int], str]) -> Any:
        """Return one control-flow node for all replicas. The first replica decides where it goes."""
        new = NodeDef(name=f"all_{node.name}", op=node.op)
        data, control = functions.data_inputs(node), [name for name in node.input if name.startswith("^")]
        if node.op in functions.BRANCHES:
            new.input.append(rename(data.pop(0), 0))
        new.input.extend(rename(name, replica) for replica in self._replicas for name in data)
        new.input.extend(dict.fromkeys(rename(name, replica) for replica in self._replicas for name in control))
        for key in node.attr:
            if key in _PER_VALUE_ATTRS:
                for _ in self._replicas:
                    new.attr[key].list.MergeFrom(node.attr[key].list)
            elif not key.startswith("_") or key == LOWERING:
                new.attr[key].CopyFrom(node.attr[key])
        condition = new.attr["cond"].func.name if node.op in functions.LOOPS else None
        for callee in functions.callees(new):
            callee.name = self.merged(callee.name, one_result=callee.name == condition)
        return new

    def _copy(self, node: Any, rename: Callable[[str, int], str]) -> list[Any]:
        copies = []
        for replica in self._replicas:
            new = self._localized(node, replica)
            new.name = f"r{replica}_{node.name}"
            new.input[:] = [rename(name, replica) for name in node.input]
            if COLOCATION in new.attr:  # It goes by the old names.
                del new.attr[COLOCATION]
            if node.op in op_kinds.FEEDS and replica:  # Element k of a feed belongs to replica k mod R.
                new.input.append(f"^r{replica - 1}_{node.name}")
            copies.append(new)
        if markers.kind(node) == markers.SUM:
            size = markers.group_size(node) or len(copies)
            for start in range(0, len(self._replicas), size):
                copies += _add_up(copies[start : start + size])
        return copies

    def _localized(self, node: Any, replica: int) -> Any:
        """Return a copy of a node with this replica's index, random stream and temporary variables."""
        new = NodeDef()
        new.CopyFrom(node)
        kind = markers.kind(node)
        if kind in (markers.INDEX, markers.COUNT):
            new.attr["value"].tensor.int_val[:] = [replica if kind == markers.INDEX else len(self._replicas)]
        elif node.op == "VarHandleOp":
            new.attr["shared_name"].s += b"_replica_%d" % replica
        elif _is_seeded(node):
            new.attr["seed2"].i += replica << 32
        for callee in functions.callees(new):
            if self._is_local.function(callee.name):
                callee.name = self._local_function(callee.name, replica)
        return new

    def _local_function(self, name: str, replica: int) -> str:
        if (name, replica) not in self._made:
            new = FunctionDef()
            new.CopyFrom(self._library[name])
            new.signature.name = system.unique_name("replica")
            for node in new.node_def:
                node.CopyFrom(self._localized(node, replica))
            self._made[name, replica] = new
        return str(self._made[name, replica].signature.name)


def _add_up(group: list[Any]) -> list[Any]:
    """Give each of these markers the sum or the mean of their operands, and return the nodes that compute it."""
    first, dtype = group[0], tf.as_dtype(group[0].attr["T"].type)
    added = []

    def add(op: str, inputs: list[str], **attributes: Any) -> str:
        added.append(NodeDef(name=f"{op}_{first.name}_all", op=op, input=inputs))
        _compat.set_attributes(added[-1], attributes)
        return f"{added[-1].name}:{_compat.op_def(op).output_arg[0].name}:0"

    total = add("AddN", [each.input[0] for each in group], N=len(group), T=dtype)
    if markers.is_mean(first):
        size = add("Const", [], value=tf.make_tensor_proto(len(group), dtype), dtype=dtype)
        total = add("RealDiv", [total, size], T=dtype)
    for each in group:
        each.input[0] = total
    return added


def _enqueue_together(copies: list[Any]) -> list[Any]:
    """Turn the replicas' enqueues into one, so that no reader or failure leaves part of a round in the queue."""
    first, types = copies[0], copies[0].attr["Tcomponents"].list.type
    stacks = []
    for number, dtype in enumerate(types, start=1):
        stacks.append(NodeDef(name=f"stack{number}_{first.name}", op="Pack", input=[c.input[number] for c in copies]))
        stacks[-1].attr["N"].i, stacks[-1].attr["T"].type, stacks[-1].attr["axis"].i = len(copies), dtype, 0
    control = {name for each in copies for name in each.input if name.startswith("^")} - {f"^{c.name}" for c in copies}
    first.op = "QueueEnqueueManyV2"
    first.input[1:] = [*(f"{stack.name}:output:0" for stack in stacks), *sorted(control)]
    return [*stacks, first]
