"""Finds what differs between replicas: values, variables, and the way that control flow takes.

Differences start at an infeed, a random op or the replica's index, and end at a sum over all replicas. One walk over
the program gives each value two labels, which answer two questions:

- `_VARIES`: can its numbers differ on an IPU? That decides the warnings, and which seed rounds an op.
- `_PER_REPLICA`: must the fallback compute it once for each replica? That decides how a program is replicated.

They mostly go together. The shape of an infeed's element is computed per replica, but an IPU knows that it cannot vary.

A small variable to which replicas write values of their own, such as a metric's, is stacked: it gets a row for each.
"""

from __future__ import annotations

import enum
from typing import Any, Collection, FrozenSet, NamedTuple, Sequence, Tuple, Union

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import functions, markers, notes
from ipu_optim.cpu._engine.passes import editing, op_kinds
from ipu_optim.cpu._engine.passes.library import Contains, Library

Variable = Union[int, bytes]
"""Its position among the program's arguments, or the name of one that the program makes for itself."""
_Labels = FrozenSet[Union[str, Variable]]
"""Those of a variable's handle also say which variables it may be."""
PerReplica = Tuple[bool, ...]
"""For each of some values, whether each replica has its own."""

_NONE: _Labels = frozenset()
_VARIES: _Labels = frozenset(["varies"])
_PER_REPLICA: _Labels = frozenset(["per replica"])

_RESOURCE = tf.resource.as_datatype_enum
_CONTROL_FLOW = functions.CALLS + functions.LOOPS + functions.BRANCHES
_WITH_NO_EFFECT = (*_CONTROL_FLOW, *functions.READS, "Assert", "VarHandleOp", "VarIsInitializedOp", "XlaLaunch")
ROW_OPS = {
    "ReadVariableOp": "ResourceGather",
    "AssignVariableOp": "ResourceScatterUpdate",
    "AssignAddVariableOp": "ResourceScatterAdd",
    "AssignSubVariableOp": "ResourceScatterSub",
}
"""What may be done to a stacked variable, and the op that does so to one row."""
_SHAPES = ("Shape", "ShapeN", "Size", "Rank", "VariableShape", "ZerosLike", "OnesLike", "OptionalHasValue")


class Plan(NamedTuple):
    """How replicas that share their variables run one call of a function. A node that is not named here runs once."""

    name: str
    nodes: set[str]
    """The nodes that each replica runs."""
    values: set[str]
    """References to the values of which each replica has its own."""
    joint: dict[str, JointFlow]
    row_accesses: set[str]
    """Those of `nodes` that read or write a stacked variable."""


class JointFlow(NamedTuple):
    """A call, a loop or a branch that runs once and carries all replicas. The first replica decides its way."""

    arguments: PerReplica
    results: PerReplica
    callees: dict[str, Plan]


class _Role(enum.Enum):
    """What a node needs when replicas share their variables."""

    FOLLOWS = "It runs for each replica if one of its operands is per replica, and otherwise once."
    EACH = "It always runs for each replica, as a random op or a print does."
    ONCE = "It runs once for all, and gives all the same result."
    GROUP_SUM = "It runs once for all, and gives each group of replicas its own result."
    WRITE = "It runs once, so its operands must be shared: it writes a variable."
    UNKNOWN = "It may change a variable in a way that is not known here."


class _Node(NamedTuple):
    """What the walk asks of a node, worked out once, since loops are walked several times."""

    definition: Any
    name: str
    op: str
    operands: list[str]
    role: _Role
    varies: bool | None
    """None where that depends on its operands."""


class Variation:
    """The analysis of one program. The variables among its arguments that are `stackable` may be stacked."""

    def __init__(self, library: Library, replicas: int, stackable: Collection[int] = ()) -> None:
        self._functions, self._replicas, self._stackable = library.functions, replicas, frozenset(stackable)
        self._joins = Contains(library, op_kinds.joins_replicas)
        self._tells_apart = Contains(library, lambda node: _knows_replicas(node) or _acts_per_replica(node))
        self._needs_all = Contains(library, lambda node: _knows_replicas(node) or functions.is_write(node))
        self._nodes: dict[str, list[_Node]] = {}
        self.drifting: set[Variable] = set()
        """The variables to which replicas may write different values."""
        self.stacked: set[Variable] = set()
        """Those that get a row for each replica, unless the program `needs_copies`."""
        self.varying: set[tuple[str, str]] = set()
        """The nodes whose values may vary, by their function's name and their own."""
        self.joins_conditionally = False
        """Whether a feed or a sum lies in control flow on which replicas may disagree."""
        self.needs_copies = False
        """Whether each replica must have variables of its own. Then `plan` does not apply."""
        count = len(library.functions[library.main].signature.input_arg)
        arguments, known = tuple(frozenset([position]) for position in range(count)), -1
        while known < len(self.drifting) + len(self.stacked):  # A read may come before the write that decides.
            known = len(self.drifting) + len(self.stacked)
            self._walked: dict[tuple[str, tuple[_Labels, ...], bool], tuple[Plan, list[_Labels]]] = {}
            self.plan, _ = self._walk(library.main, arguments, False)

    def _walk(self, name: str, arguments: Sequence[_Labels], uneven: bool) -> tuple[Plan, list[_Labels]]:
        """Return a function's plan and the labels of its results. It is `uneven` if only some replicas may run it."""
        key = name, tuple(arguments), uneven
        if key in self._walked:
            return self._walked[key]
        function, plan = self._functions[name], Plan(name, set(), set(), {}, set())
        if name not in self._nodes:
            self._nodes[name] = [self._describe(node) for node in editing.in_order(function)]
        by_value = dict(zip((argument.name for argument in function.signature.input_arg), arguments))
        by_node: dict[str, _Labels] = {}

        def labels_of(reference: str) -> _Labels:
            if reference not in by_value:
                by_value[reference] = by_node[editing.node_of(reference)]
            return by_value[reference]

        for node in self._nodes[name]:
            operands = list(map(labels_of, node.operands))
            if node.op == "IdentityN":
                plan.nodes.update([node.name] if any(_per_replica(operands)) else [])
            elif node.op in _CONTROL_FLOW:
                operands = self._control_flow(node.definition, operands, uneven, plan)
            else:
                given = _NONE.union(*operands)
                by_node[node.name] = self._numbers(node, given, uneven) | self._placement(node, given, plan)
                if uneven or by_node[node.name] >= _VARIES:
                    self.varying.add((name, node.name))
                continue
            by_value.update((f"{node.name}:output:{index}", labels) for index, labels in enumerate(operands))
        results = [labels_of(function.ret[result.name]) for result in function.signature.output_arg]
        plan.values.update(reference for reference, labels in by_value.items() if labels >= _PER_REPLICA)
        self._walked[key] = plan, results
        return plan, results

    def _describe(self, node: Any) -> _Node:
        kind, varies = markers.kind(node), None
        whole_sum = kind == markers.SUM and markers.group_size(node) in (0, self._replicas)
        if whole_sum or op_kinds.is_per_process(node) or kind == markers.ASSUMED_EQUAL or node.op in _SHAPES:
            varies = False
        elif kind == markers.INDEX or node.op in functions.INFEEDS:
            varies = True
        elif functions.is_random(node):
            varies = None if markers.SAME_SEED in node.name else True
        if _is_opaque(node):
            role = _Role.UNKNOWN
        elif functions.is_write(node):
            role = _Role.WRITE
        elif whole_sum or kind == markers.COUNT or op_kinds.runs_once(node):
            role = _Role.ONCE
        elif kind == markers.SUM:
            role = _Role.GROUP_SUM
        else:
            role = _Role.EACH if _acts_per_replica(node) else _Role.FOLLOWS
        return _Node(node, node.name, node.op, functions.data_inputs(node), role, varies)

    def _numbers(self, node: _Node, given: _Labels, uneven: bool) -> _Labels:
        """Say whether a node's results vary, or which variable they are, and note the variables that it makes drift."""
        if node.varies is not None:
            return _VARIES if node.varies else _NONE
        if node.op == "VarHandleOp":
            return frozenset([node.definition.attr["shared_name"].s])
        if node.op == "Identity":
            return given - _PER_REPLICA
        reads = "Variable" in node.op or node.op.startswith("Resource")
        varies = given >= _VARIES or (reads and not self.drifting.isdisjoint(given))
        if node.role is _Role.WRITE and (varies or uneven):
            self.drifting.update(label for label in given if not isinstance(label, str))
        return _VARIES if varies else _NONE

    def _placement(self, node: _Node, given: _Labels, plan: Plan) -> _Labels:
        """Say whether a node's results are per replica, and note in the plan if each replica runs it."""
        per_replica, variables = given >= _PER_REPLICA, {label for label in given if not isinstance(label, str)}
        if variables and node.op != "Identity":
            fits = node.op in ROW_OPS and variables <= self._stackable
            is_stacked = not self.stacked.isdisjoint(variables)
            if fits and (is_stacked or (per_replica and node.role is _Role.WRITE)):
                self.stacked |= variables
                plan.nodes.add(node.name)
                plan.row_accesses.add(node.name)
                return _PER_REPLICA
            self.needs_copies |= is_stacked
        self.needs_copies |= node.role is _Role.UNKNOWN or (node.role is _Role.WRITE and per_replica)
        if node.role is _Role.EACH or (node.role is _Role.FOLLOWS and per_replica):
            plan.nodes.add(node.name)
            return _PER_REPLICA
        return _PER_REPLICA if node.role is _Role.GROUP_SUM else _NONE

    def _control_flow(self, node: Any, operands: list[_Labels], uneven: bool, plan: Plan) -> list[_Labels]:
        choice, arguments, callees, results = self._callees(node, operands, uneven)
        self.joins_conditionally |= choice >= _VARIES and self._joins(node)
        takes_rows = not all(map(self.stacked.isdisjoint, operands))
        if not (any(_per_replica(operands)) or self._tells_apart(node) or takes_rows):
            return results
        if not (self._needs_all(node) or takes_rows):
            plan.nodes.add(node.name)
            return [labels | _PER_REPLICA for labels in results]
        plan.joint[node.name] = JointFlow(_per_replica(arguments), _per_replica(results), callees)
        self.needs_copies |= _compat.is_compiled(node) or (choice >= _PER_REPLICA and not self._joins(node))
        return results

    def _callees(
        self, node: Any, arguments: list[_Labels], uneven: bool
    ) -> tuple[_Labels, list[_Labels], dict[str, Plan], list[_Labels]]:
        """Walk what a node runs. Return the labels of its condition and its arguments, the plans, and its results."""
        is_loop, choice, plans = node.op in functions.LOOPS, _NONE, {}
        names = [node.attr["body"].func.name] if is_loop else [callee.name for callee in functions.callees(node)]
        types = node.attr["T" if is_loop else "Tout"].list.type
        if node.op in functions.BRANCHES:
            choice, *arguments = arguments
        while True:  # A loop's results are its next arguments. Labels only grow, so they settle.
            if is_loop:
                condition = node.attr["cond"].func.name
                plans[condition], (choice,) = self._walk(condition, arguments, uneven)
            disagree = choice & _VARIES
            results = arguments if is_loop else [_NONE] * len(types)
            for name in names:
                plans[name], returned = self._walk(name, arguments, uneven or bool(disagree))
                results = [a | b | (_NONE if t == _RESOURCE else disagree) for a, b, t in zip(results, returned, types)]
            if not is_loop or results == arguments:
                return choice, arguments, plans, results
            arguments = results


def _per_replica(values: Sequence[_Labels]) -> PerReplica:
    return tuple(labels >= _PER_REPLICA for labels in values)


def _acts_per_replica(node: Any) -> bool:
    """Whether each replica must run a node even on shared operands."""
    if not _compat.is_stateful(node.op):
        return markers.kind(node) == markers.INDEX
    once = functions.is_write(node) or op_kinds.runs_once(node) or node.op in _WITH_NO_EFFECT
    return not once and not notes.get(node, notes.HELPER)


def _is_opaque(node: Any) -> bool:
    if _compat.op_def(node.op) is None:
        return True
    unknown = _acts_per_replica(node) and not op_kinds.joins_replicas(node)
    return unknown and any(dtype == tf.resource for _, dtype in op_kinds.inputs(node))


def _knows_replicas(node: Any) -> bool:
    return op_kinds.joins_replicas(node) or markers.kind(node) in (markers.INDEX, markers.COUNT) or _is_opaque(node)
