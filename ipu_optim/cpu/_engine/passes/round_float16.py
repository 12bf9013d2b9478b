"""Rounds the results that earlier passes have noted, as a CPU would or as an IPU would.

A program has thousands of them, so each gets as few nodes as will do. XLA rounds in one pass over a value, but takes
as long to compile for a shape as the other ways take for hundreds of runs, so it is kept for large values.
"""

from __future__ import annotations

import math
from typing import Any, Sequence

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import functions, notes
from ipu_optim.cpu._engine.passes import editing, hand_down, op_kinds, rounding_kernels
from ipu_optim.cpu._engine.passes.library import Library
from ipu_optim.cpu._engine.passes.replica_variation import Variation
from ipu_optim.cpu._engine.passes.rounding_kernels import Kernel
from ipu_optim.cpu._engine.tally import Tally
from ipu_optim.device.arithmetic import LARGEST, Behaviour, Rounding

_MEDIUM, _LARGE = 2**13, 2**16
"""Where casts are slow, a few float32 ops round faster from so many elements, and a compiled kernel from so many."""
_LARGE_FOR_MANY_OPS = 2**14
"""Rounding stochastically, or counting, takes more ops, so there a compiled kernel pays sooner."""
_TINY = 2.0**-126
"""No finite float32 times this reaches half of float16's largest step."""
_KEYS = {Rounding.SHARED_SEED: hand_down.Value.SHARED_KEY, Rounding.OWN_SEED: hand_down.Value.OWN_KEY}


def with_sizes(library: Library, graph: tf.Graph) -> Library:
    """Note the sizes of float16 results. Only the traced graphs know their shapes, so no pass may rename them first.

    The functions that hold a feed are rewritten as well, so that `undo_jit` takes effect for them.
    """

    def note(editor: editing.Editor) -> None:
        ops = {op.name: op for op in _compat.function_ops(graph, editor.source_name)}
        for node in editor.nodes:
            if node.name in ops and op_kinds.has_half(node) and not any(functions.callees(node)):
                op = ops[node.name]
                sizes = [x.shape.num_elements() or 0 for x in op.outputs or op.inputs if x.dtype == tf.float16]
                if max(sizes, default=0) >= _MEDIUM:
                    notes.put(node, notes.SIZE, max(sizes))

    return editing.rewrite(library, lambda node: op_kinds.has_half(node) or node.op in op_kinds.FEEDS, note)


def as_on_a_cpu(library: Library) -> Library:
    """Round to nearest, and overflow to infinity."""

    def edit(editor: editing.Editor) -> None:
        rounded = {value: _nearest(editor, node, value) for node in editor.nodes for value in _unrounded(node)}
        editor.redirect(rounded, [node for node in editor.nodes if not _is_cast_to_half(node)])
        editing.drop_unused(editor.function)

    return editing.rewrite(library, _needs_rounding, edit) if any(map(_needs_rounding, library.nodes())) else library


def as_on_an_ipu(library: Library, behaviour: Behaviour, replicas: int, tally: Tally | None) -> Library:
    """This leaves placeholders for `hand_down`, where it rounds stochastically or counts."""
    if not any(map(_needs_rounding, library.nodes())):
        return library
    return editing.rewrite(library, _needs_rounding, _IpuRounding(library, behaviour, replicas, tally))


def _unrounded(node: Any) -> list[str]:
    return notes.get(node, notes.UNROUNDED) or []


def _needs_rounding(node: Any) -> bool:
    return notes.UNROUNDED in node.attr


def _is_cast_to_half(node: Any) -> bool:
    """Such a cast rounds to nearest itself."""
    return bool(node.op == "Cast" and node.attr["DstT"].type == op_kinds.HALF)


def _is_large(node: Any, kernel: Kernel) -> bool:
    least = _LARGE_FOR_MANY_OPS if kernel.stochastic or kernel.counts else _LARGE
    return (notes.get(node, notes.SIZE) or 0) >= least and _compat.has_xla()


def _nearest(editor: editing.Editor, node: Any, value: str) -> str:
    if _compat.casts_float16_slowly() and notes.SIZE in node.attr:
        if _is_large(node, Kernel()):
            return _run(editor, Kernel(), [value], node)[0]
        attributes = {"Tin": [tf.float32], "Tout": [tf.float32], notes.HELPER: b"true"}
        return editor.add("PartitionedCall", [value], node, f=editor.use(rounding_kernels.in_few_ops()), **attributes)
    return editor.cast(editor.cast(value, tf.float32, tf.float16, node), tf.float16, tf.float32, node)


def _run(editor: editing.Editor, kernel: Kernel, inputs: Sequence[str], beside: Any) -> list[str]:
    """Run a kernel, and return its outputs."""
    if _is_large(beside, kernel):
        attributes = {"Tconstants": [], "Targs": kernel.inputs, "Nresources": 0, "Tresults": kernel.outputs}
        function = editor.use(rounding_kernels.function_of(kernel))
        launch = editing.node_of(editor.add("XlaLaunch", inputs, beside, function=function, **attributes))
        return [f"{launch}:results:{index}" for index in range(len(kernel.outputs))]
    editor.add(editor.use(rounding_kernels.as_op(kernel)).name, inputs, beside, **{notes.HELPER: b"true"})
    return [value for value, _ in op_kinds.outputs(editor.function.node_def[-1])]


def _add(editor: editing.Editor, beside: Any, op: str, *inputs: str) -> str:
    """Add a float32 op that is part of rounding, at which no trap looks."""
    return editor.add(op, inputs, beside, T=tf.float32, **{notes.HELPER: b"true"})


def _saturated(editor: editing.Editor, node: Any, value: str, infinity: float) -> str:
    """Bring finite values within float16's range. An infinite one gets the magnitude `infinity`."""
    limits = [editor.constant(limit, tf.float32) for limit in (-LARGEST, LARGEST)]
    clipped = _add(editor, node, "ClipByValue", value, *limits)
    if infinity == LARGEST:
        return clipped
    if math.isnan(infinity):
        return _nan_if_infinite(editor, node, clipped, value)
    rest = _add(editor, node, "Mul", value, editor.constant(_TINY, tf.float32))
    return _add(editor, node, "AddV2", clipped, rest)


def _nan_if_infinite(editor: editing.Editor, node: Any, value: str, tested: str) -> str:
    return _add(editor, node, "Sub", value, _add(editor, node, "Sub", tested, tested))


class _IpuRounding:
    def __init__(self, library: Library, behaviour: Behaviour, replicas: int, tally: Tally | None) -> None:
        self._behaviour, self._tally = behaviour, tally
        self._varying = Variation(library, replicas).varying if behaviour.prng_stability else set()
        self._numbers = hand_down.odd_numbers("rounding")

    def __call__(self, editor: editing.Editor) -> None:
        from_host = {value: hand_down.placeholder(editor, value) for value in hand_down.Value}
        rounded, in_range = {}, {}
        for node in filter(_needs_rounding, editor.nodes):
            key = _KEYS.get(self._rounding(editor, node))
            kernel = self._kernel(node, stochastic=key is not None)
            for value in _unrounded(node):
                if key or self._tally or (_compat.casts_float16_slowly() and _is_large(node, kernel)):
                    keys = [from_host[key], editor.constant(next(self._numbers), tf.int32)] if key else []
                    outputs = _run(editor, kernel, [value, *keys], node)
                    rounded[value] = in_range[value] = self._counted(editor, node, from_host, *outputs)
                else:
                    in_range[value], rounded[value] = self._to_nearest(editor, node, value, kernel)
        editor.redirect(rounded, [node for node in editor.nodes if not _is_cast_to_half(node)])
        editor.redirect(in_range, filter(_is_cast_to_half, editor.nodes))
        editing.drop_unused(editor.function)

    def _rounding(self, editor: editing.Editor, node: Any) -> Rounding:
        return self._behaviour.rounding(
            override=notes.get(node, notes.STOCHASTIC),
            identical=(editor.source_name, node.name) not in self._varying,
            all_reduce=op_kinds.is_all_reduce(node) or bool(notes.get(node, notes.ALL_REDUCE)),
        )

    def _kernel(self, node: Any, *, stochastic: bool) -> Kernel:
        overflow = math.nan if self._behaviour.nanoo else LARGEST
        infinity = math.nan if node.op in op_kinds.DIVIDING else overflow if node.op in op_kinds.EXPLODING else math.inf
        return Kernel(overflow, infinity, stochastic, counts=self._tally is not None)

    def _to_nearest(self, editor: editing.Editor, node: Any, value: str, kernel: Kernel) -> tuple[str, str]:
        """Do what the kernel does, in plain ops. Return what a cast to float16 may take, and the rounded value."""
        if node.op in op_kinds.BOUNDED:
            return value, _nearest(editor, node, value)
        if not self._behaviour.nanoo:
            saturated = _saturated(editor, node, value, kernel.infinity)
            return saturated, _nearest(editor, node, saturated)
        rounded = _nearest(editor, node, value)
        result = _nan_if_infinite(editor, node, rounded, rounded)
        if math.isinf(kernel.infinity):
            was_infinite = _add(editor, node, "IsInf", value)
            result = _add(editor, node, "SelectV2", was_infinite, value, result)
        return result, result

    def _counted(
        self, editor: editing.Editor, node: Any, from_host: dict[hand_down.Value, str], result: str, *counts: str
    ) -> str:
        if self._tally is None:
            return result
        row = editor.constant([[self._tally.row(notes.get(node, notes.PLACE), *notes.origin(node))]], tf.int32)
        inputs = [from_host[hand_down.Value.TALLY], row, *counts]
        added = editor.add("ResourceScatterNdAdd", inputs, T=tf.int64, Tindices=tf.int32)
        return editor.after(added, result, tf.float32, node)
