"""Adam with Nesterov momentum."""

from __future__ import annotations

from typing import Optional

import tensorflow as tf

from ipu_optim.optimizers._shared import beta1_power, beta_powers, moments, tiny_roots
from ipu_optim.registry import register
from ipu_optim.schema import Fraction, Positive
from ipu_optim.spec.changing import ChangingFraction
from ipu_optim.step.rule import Parameter, UpdateRule


@register("nadam")
def nadam(
    learning_rate: tf.Tensor,
    beta1: ChangingFraction = 0.9,
    beta2: Fraction = 0.999,
    epsilon: Positive = 1e-8,
    momentum_decay: Optional[Positive] = None,
) -> UpdateRule:
    """Nadam as in TensorFlow 1 and RETURNN: Adam with `beta1 * m + (1 - beta1) * g` in place of `m`.

    Args:
        beta1: The decay of `m`, the mean gradient.
        beta2: The decay of `v`, the mean squared gradient.
        epsilon: Added to the root of `v`.
        momentum_decay: Schedule the momentum as `beta1 * (1 - 0.96^(momentum_decay * t) / 2)`. Keras 2 and
            PyTorch use 0.004, and Keras 3 uses 1.
    """

    def constant(w: Parameter, m: tf.Tensor, v: tf.Tensor) -> tuple[tf.Tensor, ...]:
        m, v = moments(w.gradient, m, v, beta1, beta2)
        rate = learning_rate * tf.sqrt(1 - w.scalars["beta2_power"]) / (1 - beta1_power(w.scalars, beta1))
        return w.value - rate * (beta1 * m + (1 - beta1) * w.gradient) / (tf.sqrt(v) + epsilon), m, v

    def momentum_at(t: tf.Tensor) -> tf.Tensor:
        return beta1 * (1 - 0.96 ** (momentum_decay * t) / 2)

    def scheduled(w: Parameter, m: tf.Tensor, v: tf.Tensor) -> tuple[tf.Tensor, ...]:
        m, v = moments(w.gradient, m, v, beta1, beta2)
        now, later = momentum_at(w.scalars["t"]), momentum_at(w.scalars["t"] + 1)
        product = w.scalars["momentum_product"] * now
        direction = later * m / (1 - product * later) + (1 - now) * w.gradient / (1 - product)
        return w.value - learning_rate * direction / (tf.sqrt(v / (1 - w.scalars["beta2_power"])) + epsilon), m, v

    scalars = beta_powers(beta1, beta2)
    if momentum_decay:
        scalars["t"] = (1.0, lambda s: s["t"] + 1)
        scalars["momentum_product"] = (1.0, lambda s: s["momentum_product"] * momentum_at(s["t"]))
    update = scheduled if momentum_decay else constant
    return UpdateRule(
        "Nadam", update, {"m": 0.0, "v": 0.0}, squares=("v",), scalars=scalars, unfit=tiny_roots(epsilon, "v")
    )
