"""Ops that are placed on an IPU outside any program.

Graphcore's TensorFlow gathers them into programs by itself. The fallback runs them as TensorFlow would, once. It
refuses those that would need replicas, and warns of float16 arithmetic.
"""

from __future__ import annotations

import contextlib
import warnings
from typing import Iterator

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import system
from ipu_optim.cpu._engine.passes import op_kinds
from ipu_optim.errors import IpuWarning

_WAITING = ("ipu_optim", "uncompiled")
"""The key of a graph's collection, for the ops that were built before the system was configured."""


def note(name: str, ordinal: int) -> None:
    """Refuse an op that needs replicas: now, or once the device turns out to have some."""
    graph = _compat.root_graph()
    _check(name, ordinal)
    if graph is not None:
        graph.add_to_collection(_WAITING, (name, ordinal))


@contextlib.contextmanager
def watching_float16() -> Iterator[None]:
    """Warn of float16 arithmetic that is added to a graph inside, unless it only gives variables their first values."""
    graph = tf.compat.v1.get_default_graph()
    start = len(graph.get_operations())
    yield
    added = graph.get_operations()[start:]
    variables = [*tf.compat.v1.global_variables(), *tf.compat.v1.local_variables()]
    initial, waiting = set(), [v.initializer for v in variables if isinstance(v.initializer, tf.Operation)]
    while waiting:
        op = waiting.pop()
        if op not in initial:
            initial.add(op)
            waiting += [tensor.op for tensor in op.inputs]
    rounding = [op for op in added if op not in initial and op_kinds.rounds(op.node_def)]
    if rounding:
        warnings.warn(
            f"{rounding[0].name} is computed under ipu_scope but outside a compiled program, where the CPU fallback "
            "has a CPU's float16 arithmetic. Move it into ipu_compiler.compile.",
            IpuWarning,
            stacklevel=2,
        )


def review(graph: tf.Graph) -> None:
    for name, ordinal in graph.get_collection(_WAITING):
        _check(name, ordinal)


def _check(name: str, ordinal: int) -> None:
    configuration = system.state.configuration
    ipus = dict(enumerate(configuration.ipus if configuration else ())).get(ordinal) or 1
    if ipus > 1:
        raise NotImplementedError(
            f"{name} is used on /device:IPU:{ordinal} outside a compiled program. That device has {ipus} IPUs, and "
            "the CPU fallback has replicas only in a program. Move it into ipu_compiler.compile or IPUStrategy.run."
        )
