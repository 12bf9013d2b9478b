"""Looking at the gradients of activations."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu.eager import backprop


def capture_upstream_gradients(args: Any, tag: str = "") -> Any:
    """Return `args`, and hand their gradients to the innermost `GradientCaptureContext` under `tag`."""
    if _compat.is_saving_a_model():  # That would run the backward pass, with nothing to collect it.
        return args

    def backward(*gradients: tf.Tensor) -> list[tf.Tensor]:
        backprop._collect(tag, [tf.convert_to_tensor(gradient) for gradient in gradients])
        return list(gradients)

    @tf.custom_gradient
    def forward(*tensors: tf.Tensor) -> Any:
        return [tf.identity(tensor) for tensor in tensors], backward

    return tf.nest.pack_sequence_as(args, forward(*map(tf.convert_to_tensor, tf.nest.flatten(args))))
