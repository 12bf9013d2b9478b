"""Finds the variables that replicas may update differently, from a program's definition.

A value varies between replicas if it comes from an infeed, a random op or the replica's index, and has not
passed through a sum over all replicas. A variable drifts once such a value is written to it.
"""

from __future__ import annotations

import collections
from typing import Any, Sequence

import tensorflow as tf

from ipu_optim.cpu._engine import functions, markers
from ipu_optim.cpu._engine.passes.library import Contains, Library
from ipu_optim.cpu._engine.passes.lockstep import is_per_process, meets

_VARIES = "varies"
_RESOURCE = tf.resource.as_datatype_enum
_SHAPES = ("Shape", "ShapeN", "Size", "Rank", "VariableShape", "ZerosLike", "OnesLike", "OptionalHasValue")

Labels = set
"""What is known of a value: `_VARIES`, or, for a handle, the variable's position or node."""


class Drift:
    def __init__(self, library: Library, replicas: int) -> None:
        self._library, self._replicas, self._meets = library.functions, replicas, Contains(library, meets)
        self._labels: dict[tuple[Any, ...], Labels] = collections.defaultdict(set)
        self.variables: set[Any] = set()
        """Includes the positions of the program's arguments that drift."""
        self.nodes: set[tuple[str, str]] = set()
        """The nodes whose values may vary, by their function's name and their own."""
        self.meets_conditionally = False
        """Whether a feed or a sum lies in control flow on which replicas may disagree."""
        arguments = library.functions[library.main].signature.input_arg
        self._changed = True
        while self._changed:  # Labels only grow, so repeating settles loops and any order of nodes.
            self._changed = False
            self._visit((), library.main, [{index} for index in range(len(arguments))], False)

    def _add(self, target: Labels, labels: Labels) -> None:
        self._changed |= not labels <= target
        target |= labels

    def _visit(self, path: tuple[str, ...], name: str, arguments: Sequence[Labels], uneven: bool) -> list[Labels]:
        """Return the labels of a function's results. It is `uneven` if only some replicas may run it."""
        function, path = self._library[name], (*path, name)
        given = dict(zip((argument.name for argument in function.signature.input_arg), arguments))

        def lookup(reference: str) -> Labels:
            node, *port = reference.split(":")
            return self._labels[path, node, None] | self._labels[path, node, int(port[1])] if port else given[node]

        for node in function.node_def:
            inputs = [lookup(reference) for reference in functions.data_inputs(node)]
            if node.op == "IdentityN" or any(True for _ in functions.callees(node)):
                for index, labels in enumerate(self._each_output((*path, node.name), node, inputs, uneven)):
                    self._add(self._labels[path, node.name, index], labels)
            else:
                labels = self._output(node, set().union(*inputs), uneven)
                self._add(self._labels[path, node.name, None], labels)
                if uneven or _VARIES in labels:
                    self.nodes.add((name, node.name))
        return [lookup(function.ret[result.name]) for result in function.signature.output_arg]

    def _output(self, node: Any, inputs: Labels, uneven: bool) -> Labels:
        kind = markers.kind(node)
        whole_sum = kind == markers.SUM and markers.group_size(node) in (0, self._replicas)
        if whole_sum or is_per_process(node) or kind == markers.ASSUMED_EQUAL or node.op in _SHAPES:
            return set()
        random = functions.is_random(node) and markers.SAME_SEED not in node.name
        if random or kind == markers.INDEX or node.op in functions.INFEEDS:
            return {_VARIES}
        if node.op == "VarHandleOp":
            return {node.attr["shared_name"].s}
        if node.op == "Identity":
            return inputs
        touches = "Variable" in node.op or node.op.startswith("Resource")
        varies = _VARIES in inputs or (touches and bool(inputs & self.variables))
        if functions.is_write(node) and (varies or uneven):
            self._add(self.variables, inputs - {_VARIES})
        return {_VARIES} if varies else set()

    def _each_output(self, path: tuple[str, ...], node: Any, inputs: list[Labels], uneven: bool) -> list[Labels]:
        if node.op == "IdentityN":
            return inputs
        names = [callee.name for callee in functions.callees(node)]
        if node.op in functions.CALLS:
            return self._visit(path, names[0], inputs, uneven)
        if node.op in functions.LOOPS:
            inputs = [labels | self._labels[path[:-1], node.name, index] for index, labels in enumerate(inputs)]
            (choice,) = self._visit(path, node.attr["cond"].func.name, inputs, uneven)
            names, results = [node.attr["body"].func.name], [inputs]
        else:
            (choice, *inputs), results = inputs, []
        disagree = _VARIES in choice
        self.meets_conditionally |= disagree and self._meets(node)
        results += [self._visit(path, name, inputs, uneven or disagree) for name in names]
        merged = [set().union(*labels) for labels in zip(*results)]
        types = node.attr["T" if node.op in functions.LOOPS else "Tout"].list.type
        return [labels | {_VARIES} if disagree and t != _RESOURCE else labels for labels, t in zip(merged, types)]
