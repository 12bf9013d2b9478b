"""Adam, and the two factories that differ from it only in their settings."""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from ipu_optim.optimizers._shared import beta1_power, beta_powers, decay_of, is_set, moments, plus_decay, tiny_roots
from ipu_optim.registry import register
from ipu_optim.schema import Fraction, Positive
from ipu_optim.spec.changing import ChangingFraction, ChangingNumber
from ipu_optim.step.rule import Parameter, Scalars, UpdateRule


@register("adam")
def adam(
    learning_rate: tf.Tensor,
    beta1: ChangingFraction = 0.9,
    beta2: Fraction = 0.999,
    epsilon: Positive = 1e-8,
    amsgrad: bool = False,
    epsilon_after_correction: bool = False,
) -> UpdateRule:
    """TensorFlow's Adam: `w -= rate * sqrt(1 - beta2^t) / (1 - beta1^t) * m / (sqrt(v) + epsilon)`.

    Args:
        beta1: The decay of `m`, the mean gradient.
        beta2: The decay of `v`, the mean squared gradient.
        epsilon: Added to the root of `v`.
        amsgrad: Divide by the largest `v` so far.
        epsilon_after_correction: Add epsilon to the bias-corrected root, as PyTorch and optax do.
    """
    return _adam(
        "Adam", learning_rate, beta1, beta2, epsilon, amsgrad=amsgrad, epsilon_after_correction=epsilon_after_correction
    )


@register("adaml")
def adaml(
    learning_rate: tf.Tensor, beta1: ChangingFraction = 0.9, beta2: Fraction = 0.999, epsilon: Positive = 1e-6
) -> UpdateRule:
    """Graphcore's loss-scaling Adam, which has no bias correction: `w -= rate * m / (sqrt(v) + epsilon)`.

    Args:
        beta1: The decay of `m`, the mean gradient.
        beta2: The decay of `v`, the mean squared gradient.
        epsilon: Added to the root of `v`.
    """
    return _adam("AdamL", learning_rate, beta1, beta2, epsilon, bias_correction=False)


@register("adamw")
def adamw(
    learning_rate: tf.Tensor,
    weight_decay: ChangingNumber,
    exclude_from_weight_decay: Sequence[str],
    beta1: ChangingFraction = 0.9,
    beta2: Fraction = 0.999,
    epsilon: Positive = 1e-8,
    amsgrad: bool = False,
    bias_correction: bool = True,
    epsilon_after_correction: bool = False,
) -> UpdateRule:
    """Adam with decoupled weight decay: Adam's step, and `w -= rate * weight_decay * w`.

    Args:
        beta1: The decay of `m`, the mean gradient.
        beta2: The decay of `v`, the mean squared gradient.
        epsilon: Added to the root of `v`.
        amsgrad: Divide by the largest `v` so far.
        bias_correction: Correct `m` and `v` for starting at zero. BERT's optimizer does not.
        epsilon_after_correction: Add epsilon to the bias-corrected root, as PyTorch and optax do.
    """
    return _adam(
        "AdamW",
        learning_rate,
        beta1,
        beta2,
        epsilon,
        amsgrad=amsgrad,
        bias_correction=bias_correction,
        epsilon_after_correction=epsilon_after_correction,
        weight_decay=weight_decay,
        excluded=exclude_from_weight_decay,
    )


def _adam(
    name: str,
    rate: tf.Tensor,
    beta1: ChangingFraction,
    beta2: float,
    epsilon: float,
    *,
    amsgrad: bool = False,
    bias_correction: bool = True,
    epsilon_after_correction: bool = False,
    weight_decay: float | tf.Tensor = 0.0,
    excluded: Sequence[str] = (),
) -> UpdateRule:
    # As tensors, so that the ops of all weights share them.
    zero, decay1, decay2, small = (tf.convert_to_tensor(value, tf.float32) for value in (0, beta1, beta2, epsilon))

    def terms(scalars: Scalars) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Return both powers, where zero means no correction, and epsilon as the uncorrected root takes it."""
        power1, power2 = (beta1_power(scalars, beta1), scalars["beta2_power"]) if bias_correction else (zero, zero)
        return power1, power2, small * tf.sqrt(1 - power2) if epsilon_after_correction else small

    def update(w: Parameter, m: tf.Tensor, v: tf.Tensor, *largest: tf.Tensor) -> tuple[tf.Tensor, ...]:
        power1, power2, offset = terms(w.scalars)
        m, v = moments(w.gradient, m, v, beta1, beta2)
        largest = tuple(tf.maximum(vhat, v) for vhat in largest)
        direction = tf.sqrt(1 - power2) / (1 - power1) * m / (tf.sqrt(largest[0] if amsgrad else v) + offset)
        return (w.value - rate * plus_decay(direction, w, decay_of(w, weight_decay, excluded)), m, v, *largest)

    def kernel(g: tf.Tensor, scalars: Scalars, w: tf.Tensor, m: tf.Tensor, v: tf.Tensor) -> tf.Operation:
        power1, power2, offset = terms(scalars)
        return tf.raw_ops.ResourceApplyAdam(
            var=w, m=m, v=v, grad=g, lr=rate, epsilon=offset,
            beta1=decay1, beta2=decay2, beta1_power=power1, beta2_power=power2,
        )  # fmt: skip

    return UpdateRule(
        name,
        update,
        dict.fromkeys(("m", "v", "vhat") if amsgrad else ("m", "v"), 0.0),
        squares=("v", "vhat"),
        scalars=beta_powers(beta1, beta2) if bias_correction else None,
        kernel=None if amsgrad or is_set(weight_decay) else kernel,
        unfit=tiny_roots(epsilon, "v", "vhat"),
    )
