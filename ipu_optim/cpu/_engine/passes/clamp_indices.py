"""Lets an op carry on with an index or a label that is out of range, as compiled code does, and warns once.

The op itself stays. Its operands pass through a branch, which changes them only if a comparison finds such an index.
"""

from __future__ import annotations

import copy
import functools
import json
import threading
import warnings
from typing import Any, Iterable, Mapping

import numpy as np
import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import functions, host, notes, system
from ipu_optim.cpu._engine.passes import editing, index_rules, op_kinds
from ipu_optim.cpu._engine.passes.library import Library
from ipu_optim.errors import IpuWarning

_SHAPES = ("Shape", "ShapeN", "Size", "Rank", "VariableShape")
_OUTCOMES = {
    "index": "Here, as under XLA, a read takes the nearest element and a write is dropped; an IPU does not say which "
    "element it uses. Clip the indices, or replace those that are masked with 0.",
    "label": "As under XLA, that example's loss and gradient are NaN, and masking the loss leaves the gradient NaN. "
    "Check the number of classes, or replace the labels that are masked with 0.",
}

_warned: set[tuple[str, str]] = set()
_lock = threading.Lock()


def run(library: Library) -> Library:
    """Our own helpers, and functions that XLA compiles, are left alone."""
    program = system.unique_name("program")
    sites = [node for function in library.functions.values() for node in _sites(function)]
    marked = {(node.name, node.op) for node in sites}

    def edit(editor: editing.Editor) -> None:
        for node in _sites(editor.function):
            _guard(editor, node, program)

    return editing.rewrite(library, lambda node: (node.name, node.op) in marked, edit) if sites else library


def _sites(function: Any) -> list[Any]:
    nodes = {node.name: node for node in function.node_def}
    return [node for node in nodes.values() if node.op in index_rules.RULES and _may_be_out_of_range(node, nodes)]


def _may_be_out_of_range(node: Any, nodes: Mapping[str, Any]) -> bool:
    """Arithmetic on shapes is left as it is, so that TensorFlow can still fold it into constants."""
    rule, operands = index_rules.RULES[node.op], functions.data_inputs(node)
    if notes.get(node, notes.HELPER):
        return False
    if node.op.startswith("StridedSlice") and not _settings(node).shrink_axis_mask:  # A range is cut to fit.
        return False
    if "bad_indices_policy" in node.attr and node.attr["bad_indices_policy"].s == b"IGNORE":
        return False
    if rule.is_slice:
        return not are_constant([operands[rule.changes[0]]], nodes)
    return not (all(dtype.is_integer for _, dtype in op_kinds.inputs(node)) and are_constant(operands, nodes))


def are_constant(values: Iterable[str], nodes: Mapping[str, Any]) -> bool:
    seen, waiting = set(), list(values)
    while waiting:
        node = nodes.get(editing.node_of(waiting.pop()))
        if node is None or not (node.op in _SHAPES or op_kinds.is_pure(node)):
            return False
        if node.name not in seen and node.op not in _SHAPES:
            seen.add(node.name)
            waiting += functions.data_inputs(node)
    return True


def _settings(node: Any) -> index_rules.Settings:
    return index_rules.Settings(*(node.attr[key].i if key in node.attr else 0 for key in index_rules.Settings._fields))


def _guard(editor: editing.Editor, node: Any, program: str) -> None:
    rule, (values, dtypes) = index_rules.RULES[node.op], zip(*op_kinds.inputs(node))
    site = editor.constant(
        json.dumps([program, rule.noun, notes.get(node, notes.PLACE), *notes.origin(node)]), tf.string
    )
    waits = node.input[len(values) :] if dtypes[0] == tf.resource else []
    call = editor.add(
        "PartitionedCall",
        [site, *values, *waits],
        node,
        Tin=[tf.string, *dtypes],
        Tout=[dtypes[position] for position in rule.changes],
        f=editor.use(_repairing(rule, _settings(node), dtypes)),
        **{notes.HELPER: b"true"},
    )
    for number, position in enumerate(rule.changes):
        node.input[position] = f"{editing.node_of(call)}:output:{number}"


@functools.lru_cache(maxsize=None)
def _repairing(rule: index_rules.Rule, settings: index_rules.Settings, dtypes: tuple[tf.DType, ...]) -> Library:
    def repairing(site: tf.Tensor, *operands: tf.Tensor) -> list[tf.Tensor]:
        first = _shape(operands[0]) if rule.of_shape else operands[0]
        within, repaired = rule.check(settings, first, *operands[1:])
        given = [operands[position] for position in rule.changes]

        def warn_and_repair() -> list[tf.Tensor]:
            warned = host.run(_warn, site, given[0], within)
            notes.put_on_op(warned.op, notes.HELPER, True)
            with tf.control_dependencies([warned]):
                return [tf.identity(value) for value in repaired()]

        fine = tf.reduce_all(tf.reshape(within, [-1]), 0)
        return list(tf.compat.v1.cond(fine, lambda: given, warn_and_repair, name=_compat.LASTING, strict=True))

    specs = [tf.TensorSpec([], tf.string), *(tf.TensorSpec(None, dtype) for dtype in dtypes)]
    return without_effects(Library.traced(repairing, specs, lasting=True))


def without_effects(helper: Library) -> Library:
    """Hide the warning from the function's callers. A Session would not inline them."""
    main = copy.deepcopy(helper.functions[helper.main])
    main.signature.name, main.signature.is_stateful = f"{helper.main}_pure", False
    editing.set_control_results(main, [])
    for node in main.node_def:
        node.op = "StatelessIf" if node.op == "If" else node.op
    return helper.extended({main.signature.name: main}, main.signature.name)


def _shape(value: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.VariableShape(input=value) if value.dtype == tf.resource else tf.shape(value)


def _warn(site: bytes, indices: np.ndarray, within: np.ndarray) -> None:
    program, noun, place, name, op = json.loads(site)
    with _lock:
        if (program, noun) in _warned:
            return
        _warned.add((program, noun))
    where = f"{name} ({op}, in {place})" if place else f"{name} ({op})"
    first = np.ravel(indices)[np.argmin(within)]
    message = f"The op {where} got the {noun} {first}, which is out of range. Compiled code does not check that."
    warnings.warn(f"{message} {_OUTCOMES[noun]}", IpuWarning, stacklevel=2)
