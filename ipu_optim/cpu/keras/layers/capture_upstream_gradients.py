"""Wrappers that capture a layer's gradients, for an optimizer that `supports_captured_grads`."""

from __future__ import annotations

import warnings
from typing import Any, Callable, Mapping

from ipu_optim._compat.keras import keras
from ipu_optim.cpu.ops import grad_util_ops
from ipu_optim.errors import IpuWarning

_Layer: Any = keras.layers.Layer


class _Capturing(_Layer):
    def __init__(self, layer: Any, tag: str) -> None:
        super().__init__(name=tag, dtype=layer.dtype_policy, trainable=layer.trainable)
        self.layer, self.tag = layer, tag

    def build(self, input_shape: Any) -> None:
        """The wrapped layer builds itself when it is first called."""
        self.built = True

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "tag": self.tag, "layer": self._serialized_layer()}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Any:
        return cls(keras.layers.deserialize(config["layer"]), config["tag"])

    def _serialized_layer(self) -> dict[str, Any]:
        return keras.layers.serialize(self.layer)


@keras.utils.register_keras_serializable("ipu")
class CaptureUpstreamGradients(_Capturing):
    """Captures the gradient of `layer`'s output, under `tag`."""

    def __init__(self, layer: Any, tag: str | None = None) -> None:
        super().__init__(_checked(layer), f"{layer.name}_cug" if tag is None else tag)

    def call(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return grad_util_ops.capture_upstream_gradients(self.layer(inputs, *args, **kwargs), self.tag)


@keras.utils.register_keras_serializable("ipu")
class CaptureActivationGradients(_Capturing):
    """Captures the gradient of what enters each activation function of `layer`, under `{tag}_{argument's name}`.

    It makes a new layer from `layer`'s config, with new weights.
    """

    def __init__(self, layer: Any, tag: str | None = None) -> None:
        activations = _activations(_checked(layer))
        if not activations:
            raise ValueError(f"{layer.name} does not use an activation function. Use CaptureUpstreamGradients.")
        if layer.weights:
            message = f"CaptureActivationGradients drops the weights of {layer.name}. Load them into the wrapper."
            warnings.warn(message, IpuWarning, stacklevel=2)
        tag = f"{layer.name}_cag" if tag is None else tag
        capturing = {key: _capturing(function, f"{tag}_{key}") for key, function in activations.items()}
        super().__init__(type(layer).from_config({**layer.get_config(), **capturing}), tag)
        self._original = lambda: layer  # Keras would count a layer that is held directly as a part of this one.

    def call(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return self.layer(inputs, *args, **kwargs)

    @staticmethod
    def layer_is_supported(layer: Any) -> bool:
        return bool(_activations(_checked(layer)))

    def _serialized_layer(self) -> dict[str, Any]:
        serialized = keras.layers.serialize(self._original())
        serialized["config"]["trainable"] = self.layer.trainable
        return serialized


def _checked(layer: Any) -> Any:
    if not isinstance(layer, _Layer):
        raise ValueError(f"layer is a {type(layer).__name__}: give a Keras layer.")
    return layer


def _activations(layer: Any) -> dict[str, Callable[[Any], Any]]:
    found = {}
    for key, value in layer.get_config().items():
        if "activation" in key:
            try:
                found[key] = keras.activations.get(value)
            except (TypeError, ValueError):
                continue
    return found


def _capturing(activation: Callable[[Any], Any], tag: str) -> Callable[[Any], Any]:
    def captured(x: Any) -> Any:
        return activation(grad_util_ops.capture_upstream_gradients(x, tag))

    return captured
