"""A program as data: the definitions of its functions."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import functions

_lasting_graphs: list[tf.Graph] = []
"""A graph keeps alive the Python functions that its ops call."""


class Library(NamedTuple):
    functions: Mapping[str, Any]
    main: str
    """The name of the function that is the program."""

    @classmethod
    def read(cls, graph: tf.Graph, main: str) -> Library:
        return cls(functions.library(graph, main), main)

    @classmethod
    def traced(cls, function: Callable[..., Any], specs: Sequence[tf.TensorSpec], *, lasting: bool = False) -> Library:
        """Trace a function for a pass to add. A `lasting` one may be added to any number of programs."""
        graph = tf.Graph()
        if lasting:
            _lasting_graphs.append(graph)
        with graph.as_default():
            name = _compat.define(_compat.trace(_compat.LASTING if lasting else "ipu_update", function, specs))
            return cls.read(graph, name)

    def nodes(self) -> Iterator[Any]:
        return (node for function in self.functions.values() for node in function.node_def)

    def extended(self, definitions: Mapping[str, Any], main: str) -> Library:
        """Return a library with more functions and a new main one, without those that it no longer needs."""
        known, needed, waiting = {**self.functions, **definitions}, {}, [main]
        while waiting:
            name = waiting.pop()
            if name in known and name not in needed:
                needed[name] = known[name]
                waiting += [callee.name for node in known[name].node_def for callee in functions.named_by(node)]
                waiting += {node.op for node in known[name].node_def}
        return Library(needed, main)

    def define(self, traced: Library) -> None:
        """Make the functions that passes have added to `traced` callable from the default graph."""
        added = [function for name, function in self.functions.items() if name not in traced.functions]
        if added:
            _compat.add_function_defs(added)


class Contains:
    """Tells whether a node, or any node that it runs, passes a test."""

    def __init__(self, library: Library, test: Callable[[Any], bool]) -> None:
        self._functions, self._test = library.functions, test
        self._known: dict[str, bool] = {}

    def __call__(self, node: Any) -> bool:
        return self._test(node) or any(self.function(callee.name) for callee in functions.callees(node))

    def function(self, name: str) -> bool:
        if name not in self._known:
            self._known[name] = any(map(self, self._functions[name].node_def))
        return self._known[name]
