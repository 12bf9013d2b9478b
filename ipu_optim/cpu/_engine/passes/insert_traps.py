"""Stops the run at the op that raises a floating-point exception, as `inv`, `div0` and `oflo` ask.

A sum of squares shows cheaply that all of an op's values are finite and small. Only where it does not, the host looks
at the operands and the results, and decides.
"""

from __future__ import annotations

import functools
import json
import math
from typing import Any

import tensorflow as tf

from ipu_optim.cpu._engine import host, notes
from ipu_optim.cpu._engine.passes import editing, op_kinds
from ipu_optim.cpu._engine.passes.library import Library
from ipu_optim.device.arithmetic import LARGEST, Behaviour

_CAUSES = {
    "oflo": "overflowed. Lower the loss scale or compute it in float32",
    "div0": "divided by zero. Add an epsilon that its dtype can hold",
    "inv": "met or made a NaN, which under nanoo an overflow is too. Find where that starts",
}


def run(library: Library, behaviour: Behaviour) -> Library:
    def edit(editor: editing.Editor) -> None:
        checked = {}
        guards = [(node, list(op_kinds.outputs(node))) for node in editor.nodes if _may_raise(node)]
        for node, outputs in guards:
            guard = _guard(editor, node, behaviour)
            checked.update({value: editor.after(guard, value, dtype, node) for value, dtype in outputs})
        editor.redirect(checked)

    return editing.rewrite(library, _may_raise, edit) if behaviour.has_traps else library


def _floats(values: Any) -> list[str]:
    return [name for name, dtype in values if dtype == tf.float32]


def _may_raise(node: Any) -> bool:
    if notes.get(node, notes.UNROUNDED):
        return True
    if notes.get(node, notes.HELPER) or not op_kinds.computes(node):
        return False
    if node.op == "Cast" and tf.as_dtype(node.attr["DstT"].type).is_floating:
        return False
    return bool(_floats(op_kinds.inputs(node)))


def _guard(editor: editing.Editor, node: Any, behaviour: Behaviour) -> str:
    """Add a node that fails if `node` raises an exception whose trap is on."""
    float16 = notes.get(node, notes.UNROUNDED)
    operands, results = _floats(op_kinds.inputs(node)), float16 or _floats(op_kinds.outputs(node))
    watched = results if results and not op_kinds.is_exact(node) else operands  # A maximum may swallow a NaN.
    squares = [editor.add("L2Loss", [value], node, T=tf.float32) for value in watched]
    total = editor.add("AddN", squares, node, N=len(squares), T=tf.float32) if squares[1:] else squares[0]
    limit = editor.constant(LARGEST**2 / 2 if float16 else math.inf, tf.float32)
    facts = [behaviour, notes.get(node, notes.PLACE), *notes.origin(node), len(operands), bool(float16)]
    site = editor.constant(json.dumps([*facts, node.op in op_kinds.DIVIDING]), tf.string)
    values = [*operands, *results]
    return editor.add(
        "If",
        [editor.add("Less", [total, limit], node, T=tf.float32), site, *values],
        node,
        Tcond=tf.bool,
        Tin=[tf.string, *[tf.float32] * len(values)],
        Tout=[tf.string],
        then_branch=editor.use(_branch(len(values), asks_host=False)),
        else_branch=editor.use(_branch(len(values), asks_host=True)),
        **{notes.HELPER: b"true"},
    )


@functools.lru_cache(maxsize=None)
def _branch(values: int, *, asks_host: bool) -> Library:
    def branch(site: tf.Tensor, *tensors: tf.Tensor) -> list[tf.Tensor]:
        return [host.fail_internally(_problem, site, *tensors) if asks_host else tf.constant("")]

    specs = [tf.TensorSpec([], tf.string), *[tf.TensorSpec(None, tf.float32)] * values]
    return Library.traced(branch, specs, lasting=True)


def _problem(site: bytes, *values: Any) -> str | None:
    switches, place, name, op, operands, float16, divides = json.loads(site)
    switch = Behaviour(*switches).trap(values[:operands], values[operands:], float16=float16, divides=divides)
    if switch is None:
        return None
    where = f"{name} ({op}, in {place})" if place else f"{name} ({op})"
    return f"Tiles in excepted state: the op {where} {_CAUSES[switch]}, or turn floating_point_behaviour.{switch} off."
