"""Reads a loop's float16 weights before the loop, so that they are widened once per window and not per micro-batch."""

from __future__ import annotations

from typing import Any, Collection, Mapping

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import functions
from ipu_optim.cpu._engine.passes import editing, op_kinds
from ipu_optim.cpu._engine.passes.library import Contains, Library


def run(library: Library) -> Library:
    if not any(map(_is_read, library.nodes())):
        return library

    def hoist(editor: editing.Editor) -> None:
        for loop in editor.calls:
            if loop.op in functions.LOOPS:
                _hoist(editor, loop, editor.so_far(library))

    return editing.rewrite(library, _is_read, hoist)


def _is_read(node: Any) -> bool:
    return node.op == "ReadVariableOp" and op_kinds.has_half(node)


def _is_write(node: Any) -> bool:
    """An op with no definition is a function that is called by its name, which could do anything."""
    return (functions.is_write(node) and op_kinds.has_half(node)) or _compat.op_def(node.op) is None


def _hoist(editor: editing.Editor, loop: Any, inside: Library) -> None:
    """Two handles may be one variable, so a loop that writes any float16 variable is left as it is."""
    body, condition = (inside.functions[loop.attr[key].func.name] for key in ("body", "cond"))
    if Contains(inside, _is_write)(loop):
        return
    positions = sorted(_read_by(body, inside.functions) & _unchanged_by(body))
    if not positions:
        return
    handles, waits = functions.data_inputs(loop), [name for name in loop.input if name.startswith("^")]
    for position in positions:
        value = editor.add("ReadVariableOp", [handles[position], *waits], dtype=tf.float16)
        editing.pass_argument(loop, value, tf.float16)
    new_body, new_condition = editor.edit(body, None), editor.edit(condition, None)
    for value in _supply(new_body, positions, inside.functions):
        new_body.add_result(value, tf.float16)
        new_condition.add_argument(tf.float16)
    loop.attr["body"].func.name, loop.attr["cond"].func.name = new_body.name, new_condition.name


def _arguments(function: Any) -> list[str]:
    return [argument.name for argument in function.signature.input_arg]


def _is_call(node: Any) -> bool:
    return node.op in functions.CALLS and editing.is_open(node)


def _read_by(function: Any, known: Mapping[str, Any]) -> set[int]:
    """Return the positions of the arguments that are float16 variables which a function or its callees read."""
    handles = set()
    for node in function.node_def:
        if _is_read(node):
            handles.add(node.input[0])
        elif _is_call(node):
            handles.update(node.input[position] for position in _read_by(known[node.attr["f"].func.name], known))
    return {position for position, name in enumerate(_arguments(function)) if name in handles}


def _unchanged_by(body: Any) -> set[int]:
    copies = {f"{node.name}:output:0": node.input[0] for node in body.node_def if node.op == "Identity"}
    results = [body.ret[result.name] for result in body.signature.output_arg]
    return {
        i for i, (given, result) in enumerate(zip(_arguments(body), results)) if copies.get(result, result) == given
    }


def _supply(editor: editing.Editor, positions: Collection[int], known: Mapping[str, Any]) -> list[str]:
    """Make a function take the values of the variables at these positions as well, and return the new arguments."""
    handles = _arguments(editor.function)
    values = {handles[position]: editor.add_argument(tf.float16) for position in positions}
    renamed = {}
    for node in editor.nodes:
        if _is_read(node) and node.input[0] in values:
            node.op, node.input[0], node.attr["T"].type = "Identity", values[node.input[0]], op_kinds.HALF
            del node.attr["dtype"]
            renamed[f"{node.name}:value:0"] = f"{node.name}:output:0"
        elif _is_call(node):
            source = known[node.attr["f"].func.name]
            passed = [position for position in sorted(_read_by(source, known)) if node.input[position] in values]
            if passed:
                callee = editor.edit(source, node)
                _supply(callee, passed, known)
                node.attr["f"].func.name = callee.name
            for position in passed:
                editing.pass_argument(node, values[node.input[position]], tf.float16)
    editor.redirect(renamed)
    return list(values.values())
