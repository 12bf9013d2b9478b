"""Which nodes of a program reach the compiler. TensorFlow first drops those that have no effect and no user."""

from __future__ import annotations

from typing import Any, Callable, Iterable

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import functions
from ipu_optim.cpu._engine.compiling.calls import Call, Function, Value
from ipu_optim.cpu._engine.passes.editing import node_of


class Liveness:
    """`is_pruned` tells the nodes that are dropped in spite of their effects, unless something asks for them."""

    def __init__(self, is_pruned: Callable[[Call, Any], bool]) -> None:
        self._is_pruned = is_pruned
        self._needed: dict[Call, set[str]] = {}

    def is_live(self, call: Call, node: Any) -> bool:
        return node.name in self._needed_in(call)

    def _needed_in(self, call: Call) -> set[str]:
        """Return the names of the live nodes, and the references to the values that they use."""
        if call not in self._needed:
            self._needed[call] = self._find(call) if not call.caller or self.is_live(call.caller, call.node) else set()
        return self._needed[call]

    def _find(self, call: Call) -> set[str]:
        function, results = call.function, call.function.results
        if call.caller and call.is_inlined:
            used = self._needed_in(call.caller)
            results = [x for index, x in enumerate(results) if f"{call.node.name}:output:{index}" in used]
        # The first trace of a tf.function also holds the initial values of its variables. That trace never runs.
        initializing = {node.name for node in function.calls if _initializes(call, node)}
        initial = _ancestors(function, initializing, (), ())
        stateful = [name for name, node in function.nodes.items() if _compat.is_stateful(node.op)]
        pruned = {name for name in stateful if self._is_pruned(call, function.nodes[name])}
        effects = [name for name in stateful if name not in pruned and name not in initial]
        return _ancestors(function, [*results, *effects], initializing, pruned)


def _initializes(call: Call, node: Any) -> bool:
    condition = Value(call, node.input[0]).node if node.op in functions.BRANCHES else None
    while condition is not None and condition.op in ("Identity", "Squeeze"):
        condition = Value(call, condition.input[0]).node
    return condition is not None and condition.op == "VarIsInitializedOp"


def _ancestors(function: Function, roots: Iterable[str], stops: Iterable[str], pruned: Iterable[str]) -> set[str]:
    found, waiting, stops, pruned = set(), list(roots), set(stops), {f"^{name}" for name in pruned}
    results = set(map(node_of, function.results))
    while waiting:
        reference = waiting.pop()
        name = node_of(reference)
        if name in function.nodes and name not in found and name not in stops:
            node = function.nodes[name]
            # Tracing makes each effect wait for earlier ones, and the results for all. That asks for none of them.
            if name in results:
                waiting += functions.data_inputs(node)
            else:
                waiting += set(node.input) - pruned if pruned and _compat.is_stateful(node.op) else node.input
            found.add(name)
        found.add(reference)
    return found - stops
