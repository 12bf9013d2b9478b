"""Printing from the device, and counting its iterations."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import accumulation, system


def print_tensor(input: Any, name: str = "") -> tf.Operation:
    return tf.print(f"{name}:", input, summarize=-1)


def get_current_iteration_counter(name: str | None = None, **kwargs: Any) -> tf.Tensor:
    """Return how often the innermost loop has run. In a pipeline, that is the micro-batch's place in its window."""
    if accumulation.current():
        raise NotImplementedError("The CPU fallback has no iteration counter in a weight update. Count in a variable.")
    for graph in _compat.enclosing_graphs():
        index = getattr(graph, system.MICRO_BATCH_INDEX, None)
        if index is not None or _compat.is_loop_body(graph):
            return tf.identity(tf.cast(_compat.loop_counter(graph) if index is None else index, tf.int32), name)
    return tf.constant(0, name=name)
