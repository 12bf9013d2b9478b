"""A program as a tree of calls, in which a value can be followed from one function into another."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Iterator, Mapping, NamedTuple

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import functions, markers
from ipu_optim.cpu._engine.passes.editing import node_of
from ipu_optim.cpu._engine.passes.library import Library
from ipu_optim.cpu._engine.stages import MICRO_BATCH, WEIGHT_UPDATE, places


class Function:
    """A definition, indexed once for all of its calls."""

    def __init__(self, definition: Any) -> None:
        self.definition, self.name = definition, definition.signature.name
        self.nodes = {node.name: node for node in definition.node_def}
        self.positions = {argument.name: index for index, argument in enumerate(definition.signature.input_arg)}
        self.results = [definition.ret[result.name] for result in definition.signature.output_arg]
        self.calls = [node for node in self.nodes.values() if node.op in _RUN_FUNCTIONS]

    def passes_through(self, position: int) -> bool:
        """Whether the body of a loop returns one of its arguments unchanged."""
        reference = self.results[position]
        while node_of(reference) in self.nodes and self.nodes[node_of(reference)].op == "Identity":
            reference = self.nodes[node_of(reference)].input[0]
        return self.positions.get(reference) == position


_RUN_FUNCTIONS = frozenset(functions.CALLS + functions.LOOPS + functions.BRANCHES)


class Call:
    """One place at which a function runs. `node` is the call, loop or branch in `caller` that runs it."""

    def __init__(self, function: Function, known: dict[str, Function], caller: Call | None, node: Any) -> None:
        self.function, self.caller, self.node = function, caller, node
        self.callees = {
            each.name: [Call(known[callee.name], known, self, each) for callee in functions.callees(each)]
            for each in function.calls
        }
        """By the name of the node. A loop has its body and then its condition."""

    @classmethod
    def of(cls, library: Library) -> Call:
        known = {name: Function(definition) for name, definition in library.functions.items()}
        return cls(known[library.main], known, None, None)

    def tree(self) -> Iterator[Call]:
        yield self
        for callees in self.callees.values():
            for callee in callees:
                yield from callee.tree()

    def chain(self) -> Iterator[Call]:
        """Yield this call, and then those around it."""
        yield self
        yield from self.caller.chain() if self.caller else ()

    @property
    def is_inlined(self) -> bool:
        return self.node is not None and self.node.op in functions.CALLS

    @property
    def is_in_pipeline(self) -> bool:
        return any(name in call.function.name for call in self.chain() for name in (MICRO_BATCH, WEIGHT_UPDATE))

    @functools.cached_property
    def places(self) -> Mapping[str, str]:
        """If this is a micro-batch, which part of the pipeline each of its ops is in."""
        return places(self.graph) if MICRO_BATCH in self.function.name and self.graph else {}

    @functools.cached_property
    def graph(self) -> Any:
        """The graph that the function was traced to, whose ops know where they were written."""
        around = next((call.graph for call in list(self.chain())[1:] if call.graph), tf.compat.v1.get_default_graph())
        return _compat.function_graph(around, self.function.name)

    def op(self, node: Any) -> tf.Operation | None:
        """A definition adds a number to the name of a node that one of its arguments or results has too."""
        for name in (node.name, node.name.rpartition("_")[0]) if self.graph else ():
            with contextlib.suppress(KeyError):
                op = self.graph.get_operation_by_name(name)
                if op.type == node.op:
                    return op
        return None


class Value(NamedTuple):
    call: Call
    reference: str
    """As in a node's inputs: the name of an argument, or `node:output:index`."""

    @property
    def node(self) -> Any:
        """The node that computes it, or None for an argument."""
        return self.call.function.nodes[node_of(self.reference)] if ":" in self.reference else None

    def operands(self) -> list[Value]:
        return [Value(self.call, reference) for reference in functions.data_inputs(self.node)]

    def origin(self) -> Value:
        """Follow it back through all that only hands it on."""
        value, earlier = self, self._handed_on_from()
        while earlier:
            value, earlier = earlier, earlier._handed_on_from()
        return value

    def _handed_on_from(self) -> Value | None:
        call, node = self.call, self.node
        if node is None:
            position = call.function.positions[self.reference]
            if call.caller is None:
                return None
            if call.node.op in functions.LOOPS and not _keeps(call.caller, call.node, position):
                return None
            return Value(call.caller, call.node.input[position + (call.node.op in functions.BRANCHES)])
        if node.op not in _HAND_ON or markers.kind(node):
            return None
        position = int(self.reference.rpartition(":")[2])
        if node.op in functions.CALLS:
            callee = call.callees[node.name][0]
            return Value(callee, callee.function.results[position])
        return (
            None
            if node.op in functions.LOOPS and not _keeps(call, node, position)
            else Value(call, node.input[position])
        )


_HAND_ON = frozenset(("Identity", "IdentityN", *functions.CALLS, *functions.LOOPS))


def _keeps(call: Call, loop: Any, position: int) -> bool:
    return call.callees[loop.name][0].function.passes_through(position)
