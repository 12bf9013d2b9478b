"""Holds each node of a program against the rules in `device/ops.py`."""

from __future__ import annotations

import functools
from typing import Any, Iterator, NamedTuple, Sequence

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import functions, stages
from ipu_optim.cpu._engine.compiling.calls import Call, Value
from ipu_optim.cpu._engine.compiling.constants import Constants
from ipu_optim.cpu._engine.compiling.sites import Site
from ipu_optim.device import ops
from ipu_optim.device.ops import Known, Objection

_BOUND_UNDER_XLA = ("_known_len_tf_for_stmt", "_tf_range_for_stmt", "_tf_ragged_for_stmt")
"""AutoGraph gives these loops a `maximum_iterations` only if it traces for XLA, and so does Keras 2's `rnn`."""
_ONLY_HAND_ON = ("Const", "Identity", "IdentityN", *functions.CALLS, *functions.BRANCHES, *functions.LOOPS)
"""A dtype that no op takes is reported where it is computed or used."""


class Finding(NamedTuple):
    call: Call
    node: Any
    objection: Objection
    dtype: str = ""


class Rules:
    def __init__(self, traced: tf.Graph) -> None:
        self._known = Constants(traced).known

    def findings(self, main: Call) -> Iterator[Finding]:
        """Yield what is wrong with each node, whether or not the program needs it."""
        reads = []
        for call in main.tree():
            for node in call.function.nodes.values():
                op = node.op
                if op == "Const":
                    continue
                objection, dtypes, constant_inputs = _rules_for(op)
                found = [Finding(call, node, objection)] if objection else _dtype_findings(call, node, dtypes)
                if found and not self._is_folded(call, node):
                    yield from found
                elif op in _SPECIAL:
                    yield from _SPECIAL[op](self, call, node)
                elif constant_inputs:
                    yield from self._inputs(call, node)
                elif op in functions.INFEEDS:
                    reads.append((call, node))
            yield from _second_backward_passes(call)
        yield from _second_reads(reads)

    def _is_folded(self, call: Call, node: Any) -> bool:
        return self._known(Value(call, f"{node.name}:output:0")) is Known.FOLDED

    def _inputs(self, call: Call, node: Any) -> Iterator[Finding]:
        for name, position in _positions(node):
            known = self._known(Value(call, node.input[position]))
            if known > Known.COMPILING:
                objection = ops.input_objection(node.op, name, known, in_pipeline=call.is_in_pipeline)
                yield from [Finding(call, node, objection)] if objection else ()

    def _varies(self, call: Call, reference: str) -> bool:
        return self._known(Value(call, reference)) > Known.ARGUMENT

    def _slice(self, call: Call, node: Any) -> Iterator[Finding]:
        _, begin, size = node.input[:3]
        if self._varies(call, size) or (self._varies(call, begin) and -1 in _integers(call, node, 2)):
            yield Finding(call, node, ops.DYNAMIC_SIZE)

    def _strided_slice(self, call: Call, node: Any) -> Iterator[Finding]:
        yield from self._inputs(call, node)
        for position, mask in ((1, "begin_mask"), (2, "end_mask")):
            if not self._varies(call, node.input[position]):
                continue
            if set(_integers(call, node, 3)) - {1}:
                yield Finding(call, node, ops.STRIDE_WITH_DATA)
            fixed = sum(node.attr[key].i for key in (mask, "shrink_axis_mask") if key in node.attr)
            origin = Value(call, node.input[position]).origin()
            axes = origin.operands() if origin.node is not None and origin.node.op == "Pack" else [origin]
            if any(self._varies(*value) and not fixed >> axis & 1 for axis, value in enumerate(axes)):
                yield Finding(call, node, ops.DYNAMIC_SIZE)

    def _random_integers(self, call: Call, node: Any) -> Iterator[Finding]:
        yield from self._inputs(call, node)
        if any(self._known(Value(call, bound)) > Known.COMPILING for bound in node.input[1:3]):
            yield Finding(call, node, ops.RANDOM_BOUND)

    def _set_item(self, call: Call, node: Any) -> Iterator[Finding]:
        """TensorFlow 2.6 has an op for this, which has no kernel."""
        if "resize_if_index_out_of_bounds" in node.attr and node.attr["resize_if_index_out_of_bounds"].b:
            yield Finding(call, node, ops.GROWING_ARRAY)

    def _loop(self, call: Call, node: Any) -> Iterator[Finding]:
        """To differentiate a loop, TensorFlow gives it lists, whose size is the loop's `maximum_iterations`."""
        lists = (Value(call, reference).node for reference in functions.data_inputs(node))
        sizes = {each.input[1] for each in lists if each is not None and each.op == "EmptyTensorList"}
        if node.input[1] not in sizes:
            return
        limit = Value(call, node.input[1]).origin()
        is_unset = limit.node is not None and limit.node.op == "Const" and _constant(limit.node) == [-1]
        if self._varies(*limit) or (is_unset and not self._has_bound_under_xla(call, node)):
            yield Finding(call, node, ops.UNBOUNDED_LOOP)

    def _has_bound_under_xla(self, call: Call, loop: Any) -> bool:
        site, (body, condition) = Site(call, loop), call.callees[loop.name]
        if not (site.is_under(_BOUND_UNDER_XLA) or site.author == "rnn" or site.is_backward):
            return False
        comparisons = [node for node in condition.function.nodes.values() if node.op in ("Less", "Greater")]
        positions = (condition.function.positions.get(x) for node in comparisons for x in node.input)
        limits = [loop.input[i] for i in positions if i is not None and body.function.passes_through(i)]
        return site.is_backward or not any(self._varies(call, limit) for limit in limits)

    def _nothing(self, call: Call, node: Any) -> Iterator[Finding]:
        return iter(())


_SPECIAL = {
    "Slice": Rules._slice,
    "StridedSlice": Rules._strided_slice,
    "RandomUniformInt": Rules._random_integers,
    "TensorListSetItem": Rules._set_item,
    "EmptyTensorList": Rules._nothing,  # Its size is reported at its loop.
    **dict.fromkeys(functions.LOOPS, Rules._loop),
}


@functools.lru_cache(maxsize=None)
def _rules_for(op: str) -> tuple[Objection | None, Sequence[str], Sequence[str]]:
    kernel = ops.kernels().get(op)
    is_inlined = op in ("Identity", *functions.CALLS)
    return ops.op_objection(op), tuple(kernel.dtypes) if kernel and not is_inlined else (), ops.constant_inputs(op)


def _dtype_findings(call: Call, node: Any, attributes: Sequence[str]) -> list[Finding]:
    found = []
    for key in attributes:
        if key in node.attr:
            attribute = node.attr[key]
            for number in [attribute.type] if attribute.type else set(attribute.list.type):
                objection = _dtype_objection(node.op, key, number)
                if objection:
                    found.append(Finding(call, node, objection, tf.as_dtype(number).name))
    return found


@functools.lru_cache(maxsize=None)
def _dtype_objection(op: str, attribute: str, number: int) -> Objection | None:
    dtype = tf.as_dtype(number)
    if op in _ONLY_HAND_ON and dtype not in (tf.int8, tf.uint8):
        return None
    return ops.dtype_objection("While" if op in functions.LOOPS else op, attribute, dtype.name)


def _positions(node: Any) -> Iterator[tuple[str, int]]:
    """Yield the name and the position of each input that must be a constant."""
    start = 0
    for name, length, is_constant in _inputs_of(node.op):
        count = node.attr[length].i if length else 1
        yield from ((name, start + index) for index in range(count if is_constant else 0))
        start += count


@functools.lru_cache(maxsize=None)
def _inputs_of(op: str) -> list[tuple[str, str, bool]]:
    return [(x.name, x.number_attr, x.name in ops.constant_inputs(op)) for x in _compat.op_def(op).input_arg]


def _constant(node: Any) -> list[int]:
    return list(tf.make_ndarray(node.attr["value"].tensor).ravel())


def _integers(call: Call, node: Any, position: int) -> list[int]:
    """Return the elements of an input that are written out as constants."""
    origin = Value(call, node.input[position]).origin()
    parts = origin.operands() if origin.node is not None and origin.node.op == "Pack" else [origin]
    nodes = (part.origin().node for part in parts)
    return [value for each in nodes if each is not None and each.op == "Const" for value in _constant(each)]


def _second_reads(reads: Sequence[tuple[Call, Any]]) -> Iterator[Finding]:
    infeeds = [Value(call, node.input[0]).origin() for call, node in reads]
    blocks = [next(each for each in call.chain() if not each.is_inlined) for call, _ in reads]
    for index, (call, node) in enumerate(reads):
        if infeeds[index] != infeeds[0]:
            yield Finding(call, node, ops.SECOND_INFEED)
        elif (blocks[index], infeeds[0]) in zip(blocks[:index], infeeds):
            yield Finding(call, node, ops.SECOND_READ)


def _second_backward_passes(call: Call) -> Iterator[Finding]:
    is_micro_batch = stages.MICRO_BATCH in call.function.name
    for op in stages.differentiated_again(call.graph) if is_micro_batch and call.graph else ():
        yield Finding(call, call.function.nodes[op.name], ops.SECOND_BACKWARD_PASS)
