"""Terms that several algorithms have in common."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from ipu_optim.spec.changing import ChangingFraction
from ipu_optim.step.rule import Parameter, Scalars

_USUAL_BETA1 = 0.9


def beta_powers(beta1: ChangingFraction, beta2: float) -> dict[str, Any]:
    """Declare `beta ** t` for the t-th update as scalars, under the names that stock Adam saves them by.

    If `beta1` changes, the product of its values takes the place of the power. The last of them is not known in
    advance, so the usual value stands in for it: the scalar then still suits a run that goes on with a fixed one.
    """
    return {
        "beta1_power": (_USUAL_BETA1 if tf.is_tensor(beta1) else beta1, lambda s: s["beta1_power"] * beta1),
        "beta2_power": (beta2, lambda s: s["beta2_power"] * beta2),
    }


def beta1_power(scalars: Scalars, beta1: ChangingFraction) -> tf.Tensor:
    """Return the share of the mean gradient that is still its first value, zero, after this update."""
    stored = scalars["beta1_power"]
    return tf.minimum(stored / _USUAL_BETA1, 1.0) * beta1 if tf.is_tensor(beta1) else stored


def moments(
    g: tf.Tensor, m: tf.Tensor, v: tf.Tensor, beta1: ChangingFraction, beta2: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the next moving averages of the gradient and of its square."""
    return m + (g - m) * (1 - tf.convert_to_tensor(beta1)), v + (tf.square(g) - v) * (1 - tf.constant(beta2))


def is_set(option: float | tf.Tensor) -> bool:
    """Whether an option is other than 0, or changes over the run and so may be."""
    return bool(tf.is_tensor(option) or option)


def decay_of(weight: Parameter, weight_decay: float | tf.Tensor, excluded: Sequence[str]) -> float | tf.Tensor:
    return 0.0 if weight.matches(excluded) else weight_decay


def plus_decay(direction: tf.Tensor, weight: Parameter, decay: float | tf.Tensor) -> tf.Tensor:
    return direction + decay * weight.value if is_set(decay) else direction


def quotient(numerator: tf.Tensor, denominator: tf.Tensor) -> tf.Tensor:
    """Divide, by 1 in place of 0. An IPU may be set to stop at a division by zero, even one that is discarded."""
    return numerator / tf.where(denominator > 0, denominator, 1.0)


def trust_ratio(weight_norm: tf.Tensor, update_norm: tf.Tensor, ratio: tf.Tensor) -> tf.Tensor:
    """Return `ratio`, or 1 where either norm is zero."""
    return tf.where(tf.logical_and(weight_norm > 0, update_norm > 0), ratio, 1.0)


def tiny_roots(floor: float, *slots: str, least: str = "1e-6") -> dict[tuple[str, str], str]:
    """Say which slots of squares float16 cannot hold, if an update divides by their root plus about `floor`."""
    reason = (
        f"it holds no root below 6e-8, which would change the steps of tiny gradients. Set epsilon to {least} or more, "
        "or give state_dtype as a mapping that leaves this slot out."
    )
    return {(slot, "float16"): reason for slot in slots if floor < 1e-6}


def scale_free(slot: str) -> dict[tuple[str, str], str]:
    """Say that float16 cannot hold a slot whose size the update ignores, and whose tiniest values therefore count."""
    return {(slot, "float16"): "the update goes by its direction however small it is. Leave it out of state_dtype."}
