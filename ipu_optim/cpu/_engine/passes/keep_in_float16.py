"""Has moments and cross-entropies computed in float16, as in Graphcore's TensorFlow.

Stock TensorFlow casts their float16 operands to float32, and the results back. Graphcore's fork removes those casts
(`nn_impl.py`, `nn_ops.py`), so a squared deviation can saturate there, and a small probability's gradient is flushed
before the loss scale reaches it. This pass finds the float32 ops between the casts, forward and backward, and notes
that their results are to be rounded. A cast that the user wrote lies outside the function's name scope, and stays.
"""

from __future__ import annotations

import re
from typing import Any, Iterator, Mapping

import tensorflow as tf

from ipu_optim.cpu._engine import notes
from ipu_optim.cpu._engine.passes import editing, op_kinds
from ipu_optim.cpu._engine.passes.library import Library

_MOMENTS = ({"mean", "StopGradient"}, {"weighted_input_sum", "sum_of_weights"})
"""The names that `moments` and `weighted_moments` give to some of their ops."""
_CROSS_ENTROPIES = ("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")


def run(library: Library) -> Library:
    found = [scope for function in library.functions.values() for scope in _widened_scopes(function)]
    if not found:
        return library
    # A gradient's ops have the name of the scope, or of the op, within theirs.
    pattern = re.compile(rf"(^|/)({'|'.join(map(re.escape, sorted(set(found))))})(_grad(_\d+)?)?(/|$)")

    def is_inside(node: Any) -> bool:
        return bool(pattern.search(node.name))

    def is_exit(node: Any) -> bool:
        return _narrows(node) and is_inside(node)

    def note(editor: editing.Editor) -> None:
        inside = {node.name: node for node in editor.nodes if is_inside(node) or node.op == "AddN"}
        for node in _leading_to(list(filter(is_exit, editor.nodes)), inside):
            if op_kinds.computes(node) and not op_kinds.is_exact(node):
                notes.put(node, notes.UNROUNDED, [name for name, t in op_kinds.outputs(node) if t == tf.float32])

    return editing.rewrite(library, is_exit, note)


def check_batch_normalization(library: Library) -> None:
    """Raise as Graphcore's `tf.nn.batch_normalization` does, which casts the scale to float16 before it uses it."""
    for function in library.functions.values():
        scopes = {_scope(node) for node in function.node_def if re.search(r"(^|/)batchnorm(_\d+)?/Cast", node.name)}
        for scope, nodes in _members(function, scopes).items():
            factors = [_leading_to([cast], nodes, positions=1) for cast in filter(_narrows, nodes.values())]
            if any([node.op for node in each[:2]] == ["Mul", "Rsqrt"] for each in factors):
                raise TypeError(
                    f"{scope} normalizes float16 values with a float32 variance and a scale, which Graphcore's "
                    "tf.nn.batch_normalization cannot multiply. Cast the values to float32, or the statistics and the "
                    "offset to float16."
                )


def _narrows(node: Any) -> bool:
    return node.op == "Cast" and (node.attr["SrcT"].type, node.attr["DstT"].type) == (op_kinds.FLOAT, op_kinds.HALF)


def _widens(node: Any) -> bool:
    return node.op == "Cast" and (node.attr["SrcT"].type, node.attr["DstT"].type) == (op_kinds.HALF, op_kinds.FLOAT)


def _widened_scopes(function: Any) -> Iterator[str]:
    """Yield the name scopes in which one of these functions has cast its operand to float32."""
    scopes = {_scope(node) for node in function.node_def if _widens(node)} - {""}
    for scope, nodes in _members(function, scopes).items():
        names = {re.sub(r"_\d+$", "", name.rpartition("/")[2]) for name in nodes}
        logits = _leading_to([node for node in nodes.values() if node.op in _CROSS_ENTROPIES], nodes, positions=1)
        if any(each <= names for each in _MOMENTS) or any(map(_widens, logits)):
            yield scope


def _members(function: Any, scopes: set[str]) -> dict[str, dict[str, Any]]:
    """Return the nodes that lie directly in each scope, or have its name."""
    members: dict[str, dict[str, Any]] = {scope: {} for scope in scopes}
    for node in function.node_def if scopes else ():
        for scope in {_scope(node), node.name} & scopes:
            members[scope][node.name] = node
    return members


def _scope(node: Any) -> str:
    return str(node.name.rpartition("/")[0])


def _leading_to(ends: list[Any], nodes: Mapping[str, Any], *, positions: int | None = None) -> list[Any]:
    """Return those of `nodes` from which float32 values flow to the ends, through each node's first `positions`."""
    found, waiting = {}, list(ends)
    while waiting:
        for value, dtype in op_kinds.inputs(waiting.pop())[:positions]:
            source = nodes.get(editing.node_of(value)) if dtype == tf.float32 else None
            if source is not None and source.name not in found:
                found[source.name] = source
                waiting += [source] if op_kinds.is_pure(source) else []
    return list(found.values())
