"""Tells which values all replicas share, so that one set of variables and one run of an op can serve them all.

A replica's own values come from an infeed, a random op or its index, and end at a sum over all replicas. This is
stricter than `drift`, which looks for what to warn of: a value is shared only if it is computed from shared values.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple, Tuple

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import functions, markers, notes
from ipu_optim.cpu._engine.passes import editing, lockstep, op_kinds
from ipu_optim.cpu._engine.passes.library import Contains, Library

Own = Tuple[bool, ...]
"""For each of some values, whether each replica has its own."""

_CONTROL_FLOW = functions.CALLS + functions.LOOPS + functions.BRANCHES
_WITH_NO_EFFECT = (*_CONTROL_FLOW, *functions.READS, "Assert", "VarHandleOp", "VarIsInitializedOp", "XlaLaunch")


class NeedsCopies(Exception):
    """The replicas may not be able to share their variables."""


class Plan(NamedTuple):
    """How the replicas run a function. A node that is not named here runs once."""

    each: set[str]
    """The nodes that each replica runs."""
    opened: dict[str, tuple[Own, Own]]
    """The control flow that runs once and carries all replicas, with its functions' arguments and its results."""
    own: set[str]
    """References to the values that are not shared."""
    results: Own


def _has_same_seed(node: Any) -> bool:
    return functions.is_random(node) and markers.SAME_SEED in node.name


def _acts_per_replica(node: Any) -> bool:
    """Whether each replica must run a node even on shared operands, as it does a random op or a print."""
    once = functions.is_write(node) or lockstep.runs_once(node) or _has_same_seed(node) or node.op in _WITH_NO_EFFECT
    acts = _compat.is_stateful(node.op) and not once and not notes.get(node, notes.HELPER)
    return acts or markers.kind(node) == markers.INDEX


def _is_opaque(node: Any) -> bool:
    """Whether a node may change a variable in a way that is not known here."""
    if _compat.op_def(node.op) is None:
        return True
    unknown = _acts_per_replica(node) and not lockstep.meets(node)
    return unknown and any(dtype == tf.resource for _, dtype in op_kinds.inputs(node))


def _knows_replicas(node: Any) -> bool:
    return lockstep.meets(node) or markers.kind(node) in (markers.INDEX, markers.COUNT) or _is_opaque(node)


class Sharing:
    def __init__(self, library: Library, replicas: int) -> None:
        self._functions, self._replicas = library.functions, replicas
        self._meets = Contains(library, lockstep.meets)
        self._tells_apart = Contains(library, lambda node: _knows_replicas(node) or _acts_per_replica(node))
        self._needs_all = Contains(
            library, lambda node: _knows_replicas(node) or functions.is_write(node) or _has_same_seed(node)
        )
        self._plans: dict[tuple[str, Own], Plan] = {}

    def plan(self, name: str, arguments: Own) -> Plan:
        """Raises `NeedsCopies` if the function may write a replica's own value to a variable."""
        if (name, arguments) not in self._plans:
            self._plans[name, arguments] = self._plan(self._functions[name], arguments)
        return self._plans[name, arguments]

    def _plan(self, function: Any, arguments: Own) -> Plan:
        each, opened = set(), {}
        own = {argument.name for argument, is_own in zip(function.signature.input_arg, arguments) if is_own}
        for node in editing.in_order(function):
            given = tuple(reference in own for reference in functions.data_inputs(node))
            if not any(given) and not self._tells_apart(node):
                continue
            if node.op in _CONTROL_FLOW and self._needs_all(node):
                opened[node.name] = self._open(node, given)
                own.update(value for (value, _), is_own in zip(op_kinds.outputs(node), opened[node.name][1]) if is_own)
            elif _is_opaque(node) or functions.is_write(node) or _has_same_seed(node):
                raise NeedsCopies(node.name)
            elif markers.kind(node) == markers.SUM:
                if markers.group_size(node) not in (0, self._replicas):
                    own.add(f"{node.name}:output:0")
            elif not lockstep.runs_once(node) and markers.kind(node) != markers.COUNT:
                each.add(node.name)
                values = [value for value, _ in op_kinds.outputs(node)]
                own.update(itertools.compress(values, given) if node.op == "IdentityN" else values)
        results = tuple(function.ret[result.name] in own for result in function.signature.output_arg)
        return Plan(each, opened, own, results)

    def _open(self, node: Any, given: Own) -> tuple[Own, Own]:
        """Where replicas meet, the first decides the way. Elsewhere each would go its own."""
        disagree = False
        if node.op in functions.LOOPS:
            results, given = given, ()
            while results != given:
                given = results
                results = tuple(map(any, zip(given, self.plan(node.attr["body"].func.name, given).results)))
            (disagree,) = self.plan(node.attr["cond"].func.name, given).results
        else:
            if node.op in functions.BRANCHES:
                disagree, given = given[0], given[1:]
            results = tuple(map(any, zip(*(self.plan(each.name, given).results for each in functions.callees(node)))))
        if _compat.is_compiled(node) or (disagree and not self._meets(node)):
            raise NeedsCopies(node.name)
        return given, results
