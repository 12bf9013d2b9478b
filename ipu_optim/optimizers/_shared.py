"""Terms that several algorithms have in common."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from ipu_optim.step.rule import Parameter


def beta_powers(beta1: float, beta2: float) -> dict[str, Any]:
    """Declare `beta ** t` for the t-th update as scalars, under the names that stock Adam saves them by."""
    return {
        "beta1_power": (beta1, lambda scalars: scalars["beta1_power"] * beta1),
        "beta2_power": (beta2, lambda scalars: scalars["beta2_power"] * beta2),
    }


def moments(g: tf.Tensor, m: tf.Tensor, v: tf.Tensor, beta1: float, beta2: float) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the next moving averages of the gradient and of its square."""
    return m + (g - m) * (1 - tf.constant(beta1)), v + (tf.square(g) - v) * (1 - tf.constant(beta2))


def decay_of(weight: Parameter, weight_decay: float, excluded: Sequence[str]) -> float:
    return 0.0 if weight.matches(excluded) else weight_decay


def plus_decay(direction: tf.Tensor, weight: Parameter, decay: float) -> tf.Tensor:
    return direction + decay * weight.value if decay else direction


def quotient(numerator: tf.Tensor, denominator: tf.Tensor) -> tf.Tensor:
    """Divide, by 1 in place of 0. An IPU may be set to stop at a division by zero, even one that is discarded."""
    return numerator / tf.where(denominator > 0, denominator, 1.0)


def trust_ratio(weight_norm: tf.Tensor, update_norm: tf.Tensor, ratio: tf.Tensor) -> tf.Tensor:
    """Return `ratio`, or 1 where either norm is zero."""
    return tf.where(tf.logical_and(weight_norm > 0, update_norm > 0), ratio, 1.0)
