"""The forms of automatic loss scaling that keep their slots scaled, and unscale inside the formula.

The formulas are those of SDK 3.4, with its faults, so that a program computes here what it would there. They read
the scale *after* it was reviewed, so the step on which it changes is off by `increase_factor`.
"""

from __future__ import annotations

import warnings
from typing import Any

import tensorflow as tf

from ipu_optim._compat.keras import keras
from ipu_optim.cpu._compat import wrapped
from ipu_optim.cpu._compat.wrapped import Pairs
from ipu_optim.cpu.keras.optimizers._wrapper import serializable, tensorflow_variable
from ipu_optim.cpu.keras.optimizers.als_optimizer import ALSOptimizer
from ipu_optim.errors import IpuWarning

_stock: Any = wrapped.version_2 or keras.optimizers


class _Variant(ALSOptimizer):
    _ARGUMENTS: tuple[str, ...]

    def get_config(self) -> dict[str, Any]:
        config, stock = super().get_config(), self._opt.get_config()
        del config["opt"]
        return {**config, **{key: stock[key] for key in ("learning_rate", *self._ARGUMENTS)}}

    @classmethod
    def from_config(cls, config: Any, custom_objects: Any = None) -> Any:
        rate = config["learning_rate"]
        rate = keras.optimizers.schedules.deserialize(rate, custom_objects) if isinstance(rate, dict) else rate
        return cls(**{**config, "learning_rate": rate})

    def _unscaled(self, pairs: Pairs) -> Pairs:
        return pairs

    def _formula(self, pairs: Pairs) -> list[Any]:
        done = []
        for gradient, weight in pairs:
            variable = tensorflow_variable(weight)
            direction, slots = self._direction(_wide(gradient), weight)
            moved = _wide(variable) - _wide(wrapped.rate(self._opt, variable.dtype)) * direction
            targets = [tensorflow_variable(wrapped.slot(self._opt, weight, name)) for name in slots]
            for target, value in zip([variable, *targets], [moved, *slots.values()]):
                done.append(target.assign(tf.cast(value, target.dtype), read_value=False))
        return done

    def _direction(self, gradient: tf.Tensor, weight: Any) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        """Return what the rate multiplies, and the slots' new values."""
        raise NotImplementedError

    def _slot(self, weight: Any, name: str) -> tf.Tensor:
        return _wide(tensorflow_variable(wrapped.slot(self._opt, weight, name)))

    def _constant(self, weight: Any, name: str) -> tf.Tensor:
        """Return a hyperparameter, as exactly as the weight's dtype holds it."""
        return _wide(tf.cast(getattr(self._opt, name), weight.dtype))

    def _warn(self, fault: str, instead: str) -> None:
        message = f"Graphcore's {type(self).__name__} {fault}. Use ipu_optim.{instead}(..., loss_scale='dynamic')."
        warnings.warn(message, IpuWarning, stacklevel=3)


@serializable
class ALSOptimizerSGD(_Variant):
    """SGD. The options of `ALSOptimizer` follow its own."""

    _ARGUMENTS = ("momentum",)

    def __init__(self, learning_rate: Any = 0.01, momentum: float = 0.0, *args: Any, **options: Any) -> None:
        super().__init__(_stock.SGD(learning_rate, float(momentum)), *args, **options)
        self._has_momentum = momentum > 0
        if self._has_momentum:
            self._warn("multiplies its momentum by the scale's last change at every step, not once", "sgdm")

    def _direction(self, gradient: tf.Tensor, weight: Any) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        if not self._has_momentum:
            return gradient / self._lsf, {}
        kept = self._constant(weight, "momentum") * self._lsf / self._prev_lsf
        velocity = kept * self._slot(weight, "momentum") + gradient
        return velocity / self._lsf, {"momentum": velocity}


@serializable
class ALSOptimizerAdam(_Variant):
    """Adam. The options of `ALSOptimizer` follow its own."""

    _ARGUMENTS = ("beta_1", "beta_2", "epsilon")

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(_stock.Adam(learning_rate, beta_1, beta_2, epsilon), *args, **options)
        self._warn("multiplies its moments by the scale at every step, so they overflow once that exceeds 1", "adam")

    def _direction(self, gradient: tf.Tensor, weight: Any) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        beta_1, beta_2, epsilon = (self._constant(weight, name) for name in self._ARGUMENTS)
        scale = self.loss_scaling_factor
        m = beta_1 * scale * self._slot(weight, "m") + (1 - beta_1) * gradient
        v = beta_2 * scale * scale * self._slot(weight, "v") + (1 - beta_2) * gradient * gradient
        first_correction = tf.sqrt(1 - beta_2) / (1 - beta_1)
        return first_correction * m / (tf.sqrt(v) + epsilon * scale), {"m": m, "v": v}


@serializable
class ALSOptimizerRMSProp(_Variant):
    """RMSProp. The options of `ALSOptimizer` follow its own."""

    _ARGUMENTS = ("rho", "momentum", "epsilon", "centered")

    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(_stock.RMSprop(learning_rate, rho, momentum, epsilon, centered), *args, **options)
        self._has_momentum = momentum > 0
        self._warn("ignores rho and keeps no average of squares, so it steps by the gradient's sign", "rmsprop")

    def _direction(self, gradient: tf.Tensor, weight: Any) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        square, floor = gradient * gradient, self._constant(weight, "epsilon") * tf.square(self._lsf)
        if not self._has_momentum:
            return gradient / tf.sqrt(square + floor), {}
        slots = {"rms": square, "mg": gradient} if self._opt.centered else {}
        step = gradient / tf.sqrt(square + floor + (square if self._opt.centered else 0))
        velocity = self._constant(weight, "momentum") * self._slot(weight, "momentum") + step
        return velocity, {**slots, "momentum": velocity}


def _wide(value: Any) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(value), tf.float32)
