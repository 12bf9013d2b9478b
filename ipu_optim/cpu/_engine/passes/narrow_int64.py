"""Keeps int64 values to the 32 bits in which an IPU computes and stores them, and warns once if one does not fit.

Only the places at which a value can outgrow them are guarded: the program's arguments, large constants, and
arithmetic. Adding a constant is left alone, so that a program whose only int64 is a step count runs as it was traced.
"""

from __future__ import annotations

import functools
import json
import warnings
from typing import Any, Mapping

import numpy as np
import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import functions, host, notes, system
from ipu_optim.cpu._engine.passes import clamp_indices, editing
from ipu_optim.cpu._engine.passes.library import Library
from ipu_optim.errors import IpuWarning

_ADDING = frozenset(("Add", "AddV2", "Sub", "AssignAddVariableOp"))
_GROWING = _ADDING | {"AddN", "Mul", "Pow", "Square", "LeftShift", "Sum", "Prod", "Cumsum", "Cumprod", "MatMul"}
_TAKING_CONSTANTS = _GROWING | {
    *("FloorMod", "FloorDiv", "Minimum", "Maximum", "Select", "SelectV2", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"),
}
_INT64 = tf.int64.as_datatype_enum

_warned: set[str] = set()


def run(library: Library) -> Library:
    program, main = system.unique_name("program"), library.functions[library.main]
    arguments = [argument.name for argument in main.signature.input_arg if argument.type == _INT64]
    marked = {(node.name, node.op) for function in library.functions.values() for node in _sites(function)}

    def edit(editor: editing.Editor) -> None:
        def narrowed(value: str, what: str, beside: Any = None) -> str:
            site = editor.constant(json.dumps([program, what]), tf.string)
            types = {"Tin": [tf.string, tf.int64], "Tout": [tf.int64], notes.HELPER: b"true"}
            return editor.add("PartitionedCall", [site, value], beside, f=editor.use(_narrowing()), **types)

        nodes = {node.name: node for node in editor.nodes}
        replaced = {name: narrowed(name, "An argument of the program") for name in arguments if not editor.caller}
        sums = []
        for node in _sites(editor.function):
            place, (name, op) = notes.get(node, notes.PLACE), notes.origin(node)
            what = f"The op {name} ({op}, in {place})" if place else f"The op {name} ({op})"
            node.input[:] = [narrowed(x, what, node) if _is_large(x, nodes) else x for x in node.input]
            if node.op == "AssignAddVariableOp":
                sums.append((node, what))
            elif _grows(node, nodes):
                result = f"{node.name}:{_compat.op_def(node.op).output_arg[0].name}:0"
                replaced[result] = narrowed(result, what, node)
        editor.redirect(replaced)
        for node, what in sums:
            handle, added, *waits = node.input
            old = editor.add("ReadVariableOp", [handle, *waits], node, dtype=tf.int64)
            node.input[1] = narrowed(editor.add("AddV2", [old, added], node, T=tf.int64), what, node)
            node.op = "AssignVariableOp"

    return (
        editing.rewrite(library, lambda node: (node.name, node.op) in marked, edit) if marked or arguments else library
    )


def _sites(function: Any) -> list[Any]:
    found = [node for node in function.node_def if node.op in _TAKING_CONSTANTS and _is_int64(node)]
    nodes = {node.name: node for node in function.node_def} if found else {}
    return [node for node in found if _grows(node, nodes) or any(_is_large(x, nodes) for x in node.input)]


def _is_int64(node: Any) -> bool:
    return any(key in node.attr and node.attr[key].type == _INT64 for key in ("T", "dtype"))


def _grows(node: Any, nodes: Mapping[str, Any]) -> bool:
    """Arithmetic on shapes and constants is left as it is, so that TensorFlow can still fold it."""
    constant = [clamp_indices.are_constant([x], nodes) for x in functions.data_inputs(node)]
    return node.op in _GROWING and not (any(constant) if node.op in _ADDING else all(constant))


def _is_large(reference: str, nodes: Mapping[str, Any]) -> bool:
    node = nodes.get(reference.partition(":")[0])
    if node is None or node.op != "Const" or not _is_int64(node):
        return False
    value = tf.make_ndarray(node.attr["value"].tensor)
    return bool(np.any(value != value.astype(np.int32)))


@functools.lru_cache(maxsize=None)
def _narrowing() -> Library:
    def narrowing(site: tf.Tensor, value: tf.Tensor) -> list[tf.Tensor]:
        narrow = tf.cast(tf.cast(value, tf.int32), tf.int64)

        def warn() -> list[tf.Tensor]:
            warned = host.run(_warn, site, value)
            notes.put_on_op(warned.op, notes.HELPER, True)
            with tf.control_dependencies([warned]):
                return [tf.identity(narrow)]

        fits = tf.reduce_all(tf.reshape(tf.equal(narrow, value), [-1]), 0)
        return list(tf.compat.v1.cond(fits, lambda: [value], warn, name=_compat.LASTING, strict=True))

    specs = [tf.TensorSpec([], tf.string), tf.TensorSpec(None, tf.int64)]
    return clamp_indices.without_effects(Library.traced(narrowing, specs, lasting=True))


def _warn(site: bytes, values: np.ndarray) -> None:
    program, what = json.loads(site)
    if program not in _warned:
        _warned.add(program)
        wide = np.ravel(values)
        first = wide[np.argmax(wide != wide.astype(np.int32))]
        warnings.warn(
            f"{what} has the int64 value {first}. An IPU keeps 32 bits of an int64, so there and here it becomes "
            f"{first.astype(np.int32)}. Keep the values within int32, or compute them on the host.",
            IpuWarning,
            stacklevel=2,
        )
