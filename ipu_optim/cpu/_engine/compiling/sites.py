"""Where an op was written: in which stage, and in which line of the user's."""

from __future__ import annotations

import os
import sysconfig
from typing import Any, Iterable, Sequence

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import markers, stages
from ipu_optim.cpu._engine.compiling.calls import Call

_FALLBACK = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(_FALLBACK)) + os.sep
_TENSORFLOW = os.path.dirname(tf.__file__) + os.sep
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
_FRAMEWORKS = tuple(f"{os.sep}{name}{os.sep}" for name in ("keras", "tf_keras", "tensorflow_estimator", "wrapt"))
_HAND_OVER = ("stages.py", "loops.py", "ipu_compiler.py", "ipu_strategy.py", "functional_ops.py")
"""These modules of the fallback call the user's functions, which may be TensorFlow's own."""
_DIFFERENTIATE = ("_GradientsHelper", "imperative_grad")


class Site:
    def __init__(self, call: Call, node: Any) -> None:
        self._call, self._node, op = call, node, call.op(node)
        self._frames = _frames(op)
        self.is_backward = self.is_under(_DIFFERENTIATE)
        forward = op and stages.differentiated_by(op)
        if op and forward in call.function.nodes:
            self._written = _frames(call.op(call.function.nodes[forward]))
        else:
            self._written = self._frames

    def is_under(self, names: Iterable[str]) -> bool:
        """Whether one of TensorFlow's functions of these names built it, with no other code in between."""
        return any(name in names for _, _, name in self._frames[: len(self._frames) - len(self._outside_tensorflow)])

    @property
    def author(self) -> str:
        """The name of the function that asked TensorFlow for it."""
        return self._outside_tensorflow[0][2] if self._outside_tensorflow else ""

    @property
    def is_the_fallbacks(self) -> bool:
        """Whether it only stands in for something that an IPU does in another way, such as a queue."""
        path = self._outside_tensorflow[0][0] if self._outside_tensorflow else ""
        ours = path.startswith(_FALLBACK) and os.path.basename(path) not in _HAND_OVER
        return (ours and not self.is_backward) or markers.is_process_sum(self._node)

    @property
    def line(self) -> str:
        """The innermost line of the user's own. A library's will do if the whole program is installed."""
        written = [(*_compat.line_before_autograph(path, number), name) for path, number, name in self._written]
        ours = [frame for frame in written if not frame[0].startswith((_PACKAGE, _TENSORFLOW, "<frozen"))]
        ours = [frame for frame in ours if not _is_framework(frame[0])]
        own = [frame for frame in ours if not frame[0].startswith(_INSTALLED)]
        return next((f"{path}:{number}" for path, number, _ in own or ours), "")

    @property
    def place(self) -> str:
        """The part of a pipeline, or an empty string outside one."""
        node = self._node
        for call in self._call.chain():
            if stages.WEIGHT_UPDATE in call.function.name:
                return "the weight update"
            if call.places:
                return call.places.get((call.op(node) or node).name, "")
            node = call.node
        return ""

    @property
    def _outside_tensorflow(self) -> Sequence[tuple[str, int, str]]:
        first = next((i for i, frame in enumerate(self._frames) if not frame[0].startswith(_TENSORFLOW)), None)
        return () if first is None else self._frames[first:]


def _frames(op: tf.Operation | None) -> list[tuple[str, int, str]]:
    """Return the file, the line and the function of each frame, from the innermost."""
    return [(frame.filename, frame.lineno, frame.name) for frame in (op and op.traceback) or ()][::-1]


def _is_framework(path: str) -> bool:
    return path.startswith(_INSTALLED) and any(name in path for name in _FRAMEWORKS)
