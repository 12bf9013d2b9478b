"""Turning a Python function into a program of the device."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf

from ipu_optim.cpu._engine import arguments, markers, program


def compile(computation: Callable[..., Any], inputs: Sequence[Any] | None = None) -> Any:
    """Trace `computation(*inputs)` once.

    Returns:
        A list of its tensors, or its nested structure of tensors, or an op if it returns no tensor.
    """
    if inputs is not None and not isinstance(inputs, (list, tuple)):
        raise TypeError(f"inputs must be a list, not a {type(inputs).__name__}.")
    placed = program.current_ordinal() is not None or program.is_tracing()

    def traced() -> Any:
        outputs = computation(*tf.nest.map_structure(tf.convert_to_tensor, list(inputs or ())))
        if not (placed or _places_itself()):
            raise RuntimeError("The computation is not on an IPU device. Compile it inside ipu_scope('/device:IPU:0').")
        listed = [] if outputs is None else arguments.as_list(outputs)
        if any(tf.nest.is_nested(output) for output in listed):
            return outputs
        ops = [output for output in listed if isinstance(output, tf.Operation)]
        with tf.control_dependencies(ops):
            tensors = [tf.identity(output) for output in listed if not isinstance(output, tf.Operation)]
            return tensors or tf.no_op()

    return program.run(traced)


def _places_itself() -> bool:
    ops = tf.compat.v1.get_default_graph().get_operations()
    return any("IPU" in op.device for op in ops) or "ordinal" in markers.facts_in(op.node_def for op in ops)
