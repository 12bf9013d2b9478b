"""LAMB (You et al., 2019)."""

from __future__ import annotations

from typing import Optional, Sequence

import tensorflow as tf

from ipu_optim.optimizers._shared import beta1_power, beta_powers, decay_of, moments, plus_decay, quotient, trust_ratio
from ipu_optim.registry import register
from ipu_optim.schema import Fraction, Patterns, Positive
from ipu_optim.spec.changing import ChangingFraction, ChangingNumber
from ipu_optim.step.clipping import norm
from ipu_optim.step.rule import Parameter, UpdateRule


@register("lamb")
def lamb(
    learning_rate: tf.Tensor,
    weight_decay: ChangingNumber,
    exclude_from_weight_decay: Sequence[str],
    beta1: ChangingFraction = 0.9,
    beta2: Fraction = 0.999,
    epsilon: Positive = 1e-6,
    bias_correction: bool = True,
    exclude_from_layer_adaptation: Optional[Patterns] = None,
) -> UpdateRule:
    """LAMB: `u = m / (sqrt(v) + epsilon) + weight_decay * w`, `w -= rate * norm(w) / norm(u) * u`.

    Args:
        beta1: The decay of `m`, the mean gradient.
        beta2: The decay of `v`, the mean squared gradient.
        epsilon: Added to the root of `v`, after any correction.
        bias_correction: Correct `m` and `v` for starting at zero. Graphcore's BERT does not by default.
        exclude_from_layer_adaptation: Weights that step by `rate * u`. Unset, those excluded from decay.
    """
    unadapted = exclude_from_weight_decay if exclude_from_layer_adaptation is None else exclude_from_layer_adaptation

    def update(w: Parameter, m: tf.Tensor, v: tf.Tensor) -> tuple[tf.Tensor, ...]:
        m, v = moments(w.gradient, m, v, beta1, beta2)
        mean, square = m, v
        if bias_correction:
            mean, square = m / (1 - beta1_power(w.scalars, beta1)), v / (1 - w.scalars["beta2_power"])
        u = plus_decay(mean / (tf.sqrt(square) + epsilon), w, decay_of(w, weight_decay, exclude_from_weight_decay))
        rate = learning_rate
        if not w.matches(unadapted):
            size, length = norm(w.value), norm(u)
            rate = rate * trust_ratio(size, length, quotient(size, length))
        return w.value - rate * u, m, v

    scalars = beta_powers(beta1, beta2) if bias_correction else None
    return UpdateRule("LAMB", update, {"m": 0.0, "v": 0.0}, squares=("v",), scalars=scalars)
