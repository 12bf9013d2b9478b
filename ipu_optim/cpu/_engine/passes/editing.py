"""Changing a copy of a function's definition, and doing so for all functions that a pass concerns."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Collection, Iterable, Mapping, Sequence

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import functions, notes, system
from ipu_optim.cpu._engine.passes.library import Contains, Library

_STATEFUL = {
    "PartitionedCall": "StatefulPartitionedCall",
    "StatelessWhile": "While",
    "StatelessIf": "If",
    "StatelessCase": "Case",
}


class Editor:
    """A copy of a function, under a new name, for one node that runs it."""

    def __init__(self, source: Any, caller: Any, made: dict[str, Any]) -> None:
        self.source_name, self.caller, self._made = source.signature.name, caller, made
        self.function = _compat.FunctionDef()
        self.function.CopyFrom(source)
        self.function.ClearField("attr")  # Some let TensorFlow swap in another function of the old signature.
        self.name = self.function.signature.name = system.unique_name("rewritten")
        self.function.signature.is_stateful = True
        self.is_loop_body = bool(caller and caller.op in functions.LOOPS and _body(caller) == self.source_name)
        self._numbers = itertools.count()
        self._constants: dict[bytes, str] = {}
        made[self.name] = self.function
        drop_unused(self.function)
        self.nodes = list(self.function.node_def)
        """Those that it had before this edit."""
        self.calls: list[Any] = []
        """Those of them whose functions are edited too."""
        for node in self.nodes:
            _compat.forget_placement_and_types(node)
            notes.inherit(node, caller)

    def add(self, op: str, inputs: Sequence[str], beside: Any = None, **attributes: Any) -> str:
        """Add a node, and return a reference to its first output."""
        node = self.function.node_def.add(name=f"{self.name}_{next(self._numbers)}", op=op, input=inputs)
        if beside is not None:
            node.name, node.device = f"{beside.name}/{node.name}", beside.device
        _compat.set_attributes(node, attributes)
        outputs = _compat.op_def(op).output_arg
        return f"{node.name}:{outputs[0].name}:0" if outputs else str(node.name)

    def constant(self, value: Any, dtype: tf.DType, *, name: str = "") -> str:
        tensor = tf.make_tensor_proto(value, dtype)
        if not name:
            key = tensor.SerializeToString()
            if key not in self._constants:
                self._constants[key] = self.add("Const", [], value=tensor, dtype=dtype)
            return self._constants[key]
        self.add("Const", [], value=tensor, dtype=dtype)
        node = self.function.node_def[-1]
        node.name += f"/{name}"
        return f"{node.name}:output:0"

    def cast(self, value: str, source: tf.DType, target: tf.DType, beside: Any = None) -> str:
        return self.add("Cast", [value], beside, SrcT=source, DstT=target, Truncate=False)

    def after(self, reference: str, value: str, dtype: tf.DType, beside: Any) -> str:
        """Return `value`, once the node of `reference` has run."""
        return self.add("Identity", [value, f"^{node_of(reference)}"], beside, T=dtype)

    def use(self, helper: Library) -> Any:
        """Bring other functions into the library, and return an attribute that names their main one."""
        self._made.update(helper.functions)
        return _compat.NameAttrList(name=helper.main)

    def edit(self, source: Any, caller: Any) -> Editor:
        return Editor(source, caller, self._made)

    def so_far(self, library: Library) -> Library:
        """Return the library that is being rewritten, with the copies that were made so far."""
        return Library({**library.functions, **self._made}, self.name)

    def add_argument(self, dtype: tf.DType) -> str:
        name = f"{self.name}_{next(self._numbers)}"
        self.function.signature.input_arg.add(name=name, type=dtype.as_datatype_enum)
        return name

    def add_result(self, value: str, dtype: tf.DType) -> None:
        name = f"{self.name}_{next(self._numbers)}"
        self.function.signature.output_arg.add(name=name, type=dtype.as_datatype_enum)
        self.function.ret[name] = value

    def redirect(self, replacements: Mapping[str, str], nodes: Iterable[Any] | None = None) -> None:
        """Give the results, and the nodes from before this edit, other values in place of some."""
        for node in self.nodes if nodes is None else nodes:
            node.input[:] = [replacements.get(name, name) for name in node.input]
        for key, name in list(self.function.ret.items()):
            self.function.ret[key] = replacements.get(name, name)


def rewrite(library: Library, concerns: Callable[[Any], bool], edit: Callable[[Editor], None]) -> Library:
    """Edit the program, and each function in it that runs a node of some kind, callees first.

    A function is copied for each node that runs it. Those that XLA compiles, and our own helpers, are left alone.
    """
    contains = Contains(library, concerns)
    made: dict[str, Any] = {}

    def visit(name: str, caller: Any) -> str:
        editor = Editor(library.functions[name], caller, made)
        for node in editor.nodes:
            if is_open(node) and contains(node):
                editor.calls.append(node)
                for callee in functions.callees(node):
                    callee.name = visit(callee.name, node)
                node.op = _STATEFUL.get(node.op, node.op)
        edit(editor)
        return str(editor.name)

    main = visit(library.main, None)
    return library.extended(made, main)


def is_open(node: Any) -> bool:
    """Whether a node runs functions that a pass may edit."""
    closed = _compat.is_compiled(node) or notes.get(node, notes.HELPER)
    return node.op in functions.CALLS + functions.LOOPS + functions.BRANCHES and not closed


def pass_argument(call: Any, value: str, dtype: tf.DType) -> None:
    """Give a call, a loop or a branch one more input. A loop's body must also return it."""
    call.input.insert(len(functions.data_inputs(call)), value)
    call.attr["T" if call.op in functions.LOOPS else "Tin"].list.type.append(dtype.as_datatype_enum)
    if call.op in functions.LOOPS and call.attr["output_shapes"].list.shape:
        call.attr["output_shapes"].list.shape.add(unknown_rank=True)


def node_of(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


def _body(loop: Any) -> str:
    return str(loop.attr["body"].func.name)


def drop_unused(function: Any) -> None:
    """Remove what nothing needs, such as the gradient of the data. Counting or checking it would keep it alive."""
    nodes = {node.name: node for node in function.node_def}
    stateful = [name for name, node in nodes.items() if has_effects(node)]
    needed, waiting = set(), [*function.ret.values(), *function.control_ret.values(), *stateful]
    while waiting:
        name = node_of(waiting.pop())
        if name in nodes and name not in needed:
            needed.add(name)
            waiting += nodes[name].input
    remove(function, nodes.keys() - needed)


def has_effects(node: Any) -> bool:
    return _compat.is_stateful(node.op) and node.op != "XlaLaunch"


def remove(function: Any, names: Collection[str]) -> None:
    for index in reversed(range(len(function.node_def) if names else 0)):
        if function.node_def[index].name in names:
            del function.node_def[index]


def set_control_results(function: Any, names: Iterable[str]) -> None:
    """Name the nodes that must run whenever the function does."""
    function.signature.control_output[:] = dict.fromkeys(names)
    function.control_ret.clear()
    function.control_ret.update({name: name for name in function.signature.control_output})


def in_order(function: Any) -> list[Any]:
    """Return a function's nodes, each after those that it takes or waits for."""
    unseen, ordered = {node.name: node for node in function.node_def}, []
    waiting: list[tuple[str, Any]] = [(name, None) for name in reversed(unseen)]
    while waiting:
        name, ready = waiting.pop()
        if ready is not None:
            ordered.append(ready)
        elif name in unseen:
            node = unseen.pop(name)
            waiting += [(name, node), *((node_of(reference), None) for reference in node.input)]
    return ordered
