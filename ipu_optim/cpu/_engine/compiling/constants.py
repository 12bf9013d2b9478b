"""When each value of a program is known: before it is compiled, or only as it runs."""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import functions, markers
from ipu_optim.cpu._engine.compiling.calls import Value
from ipu_optim.device.ops import Known

_WHATEVER_THE_OPERANDS = {
    **dict.fromkeys(("Const", "Shape", "ShapeN", "Size", "Rank"), Known.FOLDED),
    **dict.fromkeys(("VariableShape", "TensorListLength", "TensorListElementShape"), Known.COMPILING),
    **dict.fromkeys(("ZerosLike", "OnesLike", "StatelessRandomGetAlg", "FakeParam"), Known.COMPILING),
    "ReadVariableOp": Known.VARIABLE,
    # Outside XLA, the gradient of a loop or of a branch gets even the shapes that it needs through these.
    "TensorListPopBack": Known.COMPILING,
    "OptionalGetValue": Known.COMPILING,
}
_BOUNDS = ("Minimum", "ClipByValue", "XlaSetBound")


class Constants:
    def __init__(self, traced: tf.Graph) -> None:
        self._arguments = [None] * (len(traced.inputs) - len(_compat.captured(traced))) + _compat.captured(traced)
        self._known: dict[Value, Known] = {}

    def known(self, value: Value) -> Known:
        waiting = [value]
        while waiting:  # Not by recursion: a chain of ops may be thousands long.
            current = waiting[-1]
            if current in self._known:
                waiting.pop()
                continue
            least, operands = self._sources(current)
            found = [self._known[operand] for operand in operands if operand in self._known]
            bounds = bool(operands) and current.node is not None and current.node.op in _BOUNDS
            if len(found) < len(operands) and (bounds or Known.RUNNING not in found):
                waiting.append(next(operand for operand in operands if operand not in self._known))
            elif bounds and found[-1 if len(found) > 2 else found.index(min(found))] <= Known.COMPILING:
                self._known[current] = min(max(found), Known.BOUNDED)
            else:
                self._known[current] = max([least, *found])
        return self._known[value]

    def _sources(self, value: Value) -> tuple[Known, Sequence[Value]]:
        """Return when a value is known at the earliest, and the values for which it must also wait."""
        origin = value.origin()
        node = origin.node
        if origin != value:
            return Known.FOLDED, [origin]
        if node is None:
            return Known.RUNNING if value.call.caller else self._argument(value), ()
        kind = markers.kind(node)
        if kind in (markers.INDEX, markers.SUM, markers.PARAMETER):
            return Known.RUNNING, ()
        if kind == markers.ARGUMENT:
            return Known.ARGUMENT, value.operands()
        if node.op == "OptionalGetValue" and getattr(value.operands()[0].origin().node, "op", "") in functions.INFEEDS:
            return Known.RUNNING, ()
        if node.op in _WHATEVER_THE_OPERANDS:
            return _WHATEVER_THE_OPERANDS[node.op], ()
        if node.op in functions.READS:
            return Known.VARIABLE, value.operands()[1:]
        return (Known.RUNNING, ()) if _compat.is_stateful(node.op) else (Known.FOLDED, value.operands())

    def _argument(self, value: Value) -> Known:
        """The SDK builds an eager tensor into a stage. A `tf.function` around the program is compiled with it."""
        tensor = self._arguments[value.call.function.positions[value.reference]]
        if tensor is None:
            return Known.ARGUMENT
        if _compat.is_eager_tensor(tensor):
            return Known.COMPILING
        return Known.ARGUMENT if tf.get_static_value(tensor) is None else Known.FOLDED
