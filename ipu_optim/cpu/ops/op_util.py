"""What Graphcore's recurrent layers ask about their arguments."""

from __future__ import annotations

from typing import Any

_KNOWN_MODULES = ("tensorflow.python.keras.activations", "tensorflow.python.ops.math_ops")


def get_activation_name(identifier: Any) -> str:
    """As in the SDK, a function must be TensorFlow's own, which those of `tf.keras.activations` are not."""
    if isinstance(identifier, str):
        return identifier
    if getattr(identifier, "__module__", None) not in _KNOWN_MODULES:
        raise TypeError(f"An IPU has no activation {identifier!r}. Give one by its name, such as 'tanh'.")
    return str(identifier.__name__)
