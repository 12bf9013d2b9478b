"""Rounds the results that `widen_float16` has noted, as a CPU would or as an IPU would.

Stochastic rounding must repeat after `reset_ipu_seed`, although micro-batches run side by side. So it has no
generator. Two keys come from the host with each run, the replica's own and the one that all share, and are handed down
through every function. A loop changes them in each iteration, and an op hashes one of them with a number of its own.
"""

from __future__ import annotations

import math
import random
from typing import Any, Sequence

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import functions, markers, notes
from ipu_optim.cpu._engine.passes import editing, op_kinds, rounding_kernels
from ipu_optim.cpu._engine.passes.library import Library
from ipu_optim.cpu._engine.passes.replica_variation import Variation
from ipu_optim.cpu._engine.passes.rounding_kernels import Kernel
from ipu_optim.cpu._engine.tally import Tally
from ipu_optim.device.arithmetic import LARGEST, Behaviour, Rounding

_MEDIUM, _LARGE = 2**11, 2**16
"""Where casts are slow, a few float32 ops round faster from so many elements, and a compiled kernel from so many."""


def with_sizes(library: Library, graph: tf.Graph) -> Library:
    """Note the sizes of float16 results. Only the traced graphs know their shapes, so this pass comes first."""

    def note(editor: editing.Editor) -> None:
        ops = {op.name: op for op in _compat.function_ops(graph, editor.source_name)}
        for node in editor.nodes:
            if node.name in ops and op_kinds.has_half(node) and not any(functions.callees(node)):
                op = ops[node.name]
                sizes = [x.shape.num_elements() or 0 for x in op.outputs or op.inputs if x.dtype == tf.float16]
                if max(sizes, default=0) >= _MEDIUM:
                    notes.put(node, notes.SIZE, max(sizes))

    return editing.rewrite(library, op_kinds.has_half, note) if _compat.casts_float16_slowly() else library


def as_on_a_cpu(library: Library) -> Library:
    """Round to nearest, and overflow to infinity."""

    def edit(editor: editing.Editor) -> None:
        rounded = {value: _nearest(editor, node, value) for node in editor.nodes for value in _unrounded(node)}
        editor.redirect(rounded, [node for node in editor.nodes if not _is_cast_to_half(node)])
        editing.drop_unused(editor.function)

    return editing.rewrite(library, _needs_rounding, edit) if any(map(_needs_rounding, library.nodes())) else library


def as_on_an_ipu(library: Library, behaviour: Behaviour, replicas: int, tally: Tally | None) -> Library:
    """The program gains arguments: the shared key followed by each replica's, as one vector, and the tally's handle."""
    return editing.rewrite(library, _needs_rounding, _IpuRounding(library, behaviour, replicas, tally))


def _unrounded(node: Any) -> list[str]:
    return notes.get(node, notes.UNROUNDED) or []


def _needs_rounding(node: Any) -> bool:
    return notes.UNROUNDED in node.attr


def _is_cast_to_half(node: Any) -> bool:
    return bool(node.op == "Cast" and node.attr["DstT"].type == op_kinds.HALF)


def _nearest(editor: editing.Editor, node: Any, value: str) -> str:
    size = notes.get(node, notes.SIZE) or 0
    if size >= _LARGE and _compat.has_xla():
        return _launch(editor, Kernel(), [value], node)[0]
    if size >= _MEDIUM:
        return _call(editor, rounding_kernels.in_few_ops(), Kernel(), [value], node)
    return editor.cast(editor.cast(value, tf.float32, tf.float16, node), tf.float16, tf.float32, node)


def _call(editor: editing.Editor, helper: Library, kernel: Kernel, inputs: Sequence[str], beside: Any) -> str:
    attributes = {"Tin": kernel.inputs, "Tout": kernel.outputs, notes.HELPER: b"true"}
    return editor.add("PartitionedCall", inputs, beside, f=editor.use(helper), **attributes)


def _launch(editor: editing.Editor, kernel: Kernel, inputs: Sequence[str], beside: Any) -> list[str]:
    """Run a kernel, in one pass over its operand where there is XLA, and return its outputs."""
    helper = rounding_kernels.function_of(kernel)
    if _compat.has_xla():
        attributes = {"Tconstants": [], "Targs": kernel.inputs, "Nresources": 0, "Tresults": kernel.outputs}
        first = editor.add("XlaLaunch", inputs, beside, function=editor.use(helper), **attributes)
    else:
        first = _call(editor, helper, kernel, inputs, beside)
    return [f"{first.rpartition(':')[0]}:{index}" for index in range(len(kernel.outputs))]


class _IpuRounding:
    def __init__(self, library: Library, behaviour: Behaviour, replicas: int, tally: Tally | None) -> None:
        self._behaviour, self._tally = behaviour, tally
        self._varying = Variation(library, replicas).varying if behaviour.prng_stability else set()
        self._numbers = random.Random(0)

    def __call__(self, editor: editing.Editor) -> None:
        keys = self._keys(editor)
        handle = editor.add_argument(tf.resource) if self._tally else ""
        if editor.is_loop_body and handle:
            editor.add_result(handle, tf.resource)
        for call in editor.calls:
            for key in keys.values():
                editing.pass_argument(call, key, tf.int32)
            if handle:
                editing.pass_argument(call, handle, tf.resource)
        editor.redirect(
            {
                value: self._rounded(editor, node, value, keys.get(self._rounding(editor, node)), handle)
                for node in editor.nodes
                for value in _unrounded(node)
            }
        )

    def _number(self, editor: editing.Editor) -> str:
        return editor.constant(self._numbers.randrange(-(2**31), 2**31) | 1, tf.int32)

    def _keys(self, editor: editing.Editor) -> dict[Rounding, str]:
        """Receive the keys. A loop's body also returns those of the next iteration."""
        if editor.caller is not None:
            keys = {kind: editor.add_argument(tf.int32) for kind in (Rounding.SHARED_SEED, Rounding.OWN_SEED)}
            for key in keys.values() if editor.is_loop_body else ():
                editor.add_result(editor.add("AddV2", [key, self._number(editor)], T=tf.int32), tf.int32)
            return keys
        vector, replica = editor.add_argument(tf.int32), editor.constant(0, tf.int32, name=markers.INDEX_NAME)
        own = editor.add("AddV2", [replica, editor.constant(1, tf.int32)], T=tf.int32)
        attributes = {"Tparams": tf.int32, "Tindices": tf.int32, "validate_indices": True}
        positions = {Rounding.SHARED_SEED: editor.constant(0, tf.int32), Rounding.OWN_SEED: own}
        return {kind: editor.add("Gather", [vector, position], **attributes) for kind, position in positions.items()}

    def _rounding(self, editor: editing.Editor, node: Any) -> Rounding:
        return self._behaviour.rounding(
            override=notes.get(node, notes.STOCHASTIC),
            identical=(editor.source_name, node.name) not in self._varying,
            all_reduce=op_kinds.is_all_reduce(node) or bool(notes.get(node, notes.ALL_REDUCE)),
        )

    def _rounded(self, editor: editing.Editor, node: Any, value: str, key: str | None, handle: str) -> str:
        overflow = math.nan if self._behaviour.nanoo else LARGEST
        infinity = math.nan if node.op in op_kinds.DIVIDING else overflow if node.op in op_kinds.EXPLODING else math.inf
        kernel = Kernel(overflow, infinity, stochastic=key is not None, counts=self._tally is not None)
        result, *counts = _launch(editor, kernel, [value, key, self._number(editor)] if key else [value], node)
        if self._tally is None:
            return result
        row = editor.constant([[self._tally.row(notes.get(node, notes.PLACE), *notes.origin(node))]], tf.int32)
        counted = editor.add("ResourceScatterNdAdd", [handle, row, *counts], T=tf.int64, Tindices=tf.int32)
        return editor.after(counted, result, tf.float32, node)
