"""Turning a Python function into a program of the device."""

from __future__ import annotations

import warnings
from typing import Any, Callable, Sequence

import tensorflow as tf

from ipu_optim.cpu._engine import arguments, program
from ipu_optim.errors import IpuWarning


def compile(computation: Callable[..., Any], inputs: Sequence[Any] | None = None) -> Any:
    """Trace `computation(*inputs)` once.

    Returns:
        A list of its tensors, or its nested structure of tensors, or an op if it returns no tensor.
    """
    if inputs is not None and not isinstance(inputs, (list, tuple)):
        raise TypeError(f"inputs must be a list, not a {type(inputs).__name__}.")
    if program.current_ordinal() is None and not program.is_tracing():
        message = "The SDK refuses to compile outside an IPU device. Do it inside ipu_scope('/device:IPU:0')."
        warnings.warn(message, IpuWarning, stacklevel=2)

    def traced() -> Any:
        outputs = computation(*tf.nest.map_structure(tf.convert_to_tensor, list(inputs or ())))
        listed = [] if outputs is None else arguments.as_list(outputs)
        if any(tf.nest.is_nested(output) for output in listed):
            return outputs
        ops = [output for output in listed if isinstance(output, tf.Operation)]
        with tf.control_dependencies(ops):
            tensors = [tf.identity(output) for output in listed if not isinstance(output, tf.Operation)]
            return tensors or tf.no_op()

    return program.run(traced)
