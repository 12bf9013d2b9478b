"""Computes float16 ops in float32.

A CPU's float16 kernels are slow, on TensorFlow 2.6 by a factor of 100. So each float16 value becomes a float32 that
holds the same number, through calls and loops too. It is float16 again only where the type matters: in variables,
feeds and random ops, and as the program's arguments and results. The results that need rounding get a note for the
next pass.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from ipu_optim.cpu._engine import notes
from ipu_optim.cpu._engine.passes import editing, op_kinds
from ipu_optim.cpu._engine.passes.library import Library
from ipu_optim.cpu._engine.passes.op_kinds import FLOAT, HALF
from ipu_optim.device.arithmetic import LARGEST


def run(library: Library, *, collectives: bool = False) -> Library:
    """With `collectives`, sums over processes are widened as well, which doubles the bytes that they send."""
    if not op_kinds.uses_float16(library):
        return library
    return editing.rewrite(library, op_kinds.has_half, functools.partial(_widen, collectives=collectives))


def _widen(editor: editing.Editor, *, collectives: bool) -> None:
    def can_widen(node: Any) -> bool:
        arithmetic = op_kinds.is_pure(node) or (collectives and op_kinds.is_collective_sum(node))
        return editing.is_open(node) or (arithmetic and op_kinds.takes_float32(node))

    signature, is_main = editor.function.signature, editor.caller is None
    widened = {node.name for node in editor.nodes if op_kinds.has_half(node) and can_widen(node)}
    wide = {argument.name for argument in signature.input_arg if argument.type == HALF and not is_main}
    for node in editor.nodes:
        wide.update(_halves(op_kinds.outputs(node)) if node.name in widened else ())

    @functools.lru_cache(maxsize=None)
    def converted(value: str, dtype: tf.DType) -> str:
        held_as = tf.float32 if value in wide else tf.float16
        return value if held_as == dtype else editor.cast(value, held_as, dtype)

    for node in editor.nodes:
        if node.name in widened:
            halves = _halves(op_kinds.inputs(node))
            node.input[:] = [converted(name, tf.float32) if name in halves else name for name in node.input]
            _retype(node)
        else:
            node.input[:] = [converted(name, tf.float16) if name in wide else name for name in node.input]
    for result in signature.output_arg:
        if result.type == HALF:
            dtype = tf.float16 if is_main else tf.float32
            editor.function.ret[result.name] = converted(editor.function.ret[result.name], dtype)
    for argument in () if is_main else (*signature.input_arg, *signature.output_arg):
        if argument.type == HALF:
            argument.type = FLOAT
    editor.redirect(_without_idle_casts(editor, widened), editor.function.node_def)
    for node in editor.nodes:
        if node.name in widened and node.op in op_kinds.FROM_LOWEST | op_kinds.FROM_HIGHEST:
            _keep_limit(editor, node)


def _keep_limit(editor: editing.Editor, node: Any) -> None:
    """Give float16's limit where the op would now give float32's, as for an empty segment."""
    (value, _), *_ = op_kinds.outputs(node)
    op, limit = ("Maximum", -LARGEST) if node.op in op_kinds.FROM_LOWEST else ("Minimum", LARGEST)
    users = [each for each in editor.function.node_def if value in each.input]
    limited = editor.add(op, [value, editor.constant(limit, tf.float32)], node, T=tf.float32)
    editor.redirect({value: limited}, users)


def _halves(values: Any) -> list[str]:
    return [name for name, dtype in values if dtype == tf.float16]


def _retype(node: Any) -> None:
    if op_kinds.rounds(node):
        notes.put(node, notes.UNROUNDED, _halves(op_kinds.outputs(node)))
        notes.put(node, notes.ORIGIN, notes.origin(node))
    for key, attr in node.attr.items():
        if attr.type == HALF:
            attr.type = FLOAT
        elif HALF in attr.list.type and not key.startswith("_"):
            attr.list.type[:] = [FLOAT if each == HALF else each for each in attr.list.type]
        elif attr.tensor.dtype == HALF:
            attr.tensor.CopyFrom(tf.make_tensor_proto(tf.make_ndarray(attr.tensor).astype(np.float32)))


def _without_idle_casts(editor: editing.Editor, widened: set[str]) -> dict[str, str]:
    """Turn the casts that now go from float32 to float32 into identities, and return their new references."""
    renamed = {}
    for node in editor.nodes:
        if node.name in widened and node.op == "Cast" and node.attr["SrcT"].type == node.attr["DstT"].type:
            node.op, node.attr["T"].type = "Identity", FLOAT
            for key in {"SrcT", "DstT", "Truncate"} & set(node.attr):
                del node.attr[key]
            renamed[f"{node.name}:y:0"] = f"{node.name}:output:0"
            if notes.get(node, notes.UNROUNDED):
                notes.put(node, notes.UNROUNDED, [f"{node.name}:output:0"])
    return renamed
