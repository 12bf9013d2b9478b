"""LAMB (You et al., 2019)."""

from __future__ import annotations

from typing import Optional, Sequence

import tensorflow as tf

from ipu_optim.optimizers._shared import (
    beta1_power,
    beta_powers,
    decay_of,
    is_set,
    moments,
    plus_decay,
    quotient,
    scale_free,
    tiny_roots,
    trust_ratio,
)
from ipu_optim.registry import register
from ipu_optim.schema import Fraction, Patterns, Positive, refuse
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
    fused_qkv: Patterns = (),
    decay_first: bool = False,
) -> UpdateRule:
    """LAMB: `u = m / (sqrt(v) + epsilon) + weight_decay * w`, `w -= rate * norm(w) / norm(u) * u`.

    Args:
        beta1: The decay of `m`, the mean gradient.
        beta2: The decay of `v`, the mean squared gradient.
        epsilon: Added to the root of `v`, after any correction.
        bias_correction: Correct `m` and `v` for starting at zero. Graphcore's BERT does not by default.
        exclude_from_layer_adaptation: Weights that step by `rate * u`. Unset, those excluded from decay.
        fused_qkv: Weights whose last axis holds query, key and value side by side. Each third has its own norms.
        decay_first: Decay by `w -= rate * weight_decay * w` before the step, and not as a part of `u`, as Keras does.
    """
    unadapted = exclude_from_weight_decay if exclude_from_layer_adaptation is None else exclude_from_layer_adaptation

    def adapted(value: tf.Tensor, u: tf.Tensor) -> tf.Tensor:
        size, length = norm(value), norm(u)
        return learning_rate * trust_ratio(size, length, quotient(size, length)) * u

    def step(w: Parameter, u: tf.Tensor) -> tf.Tensor:
        if w.matches(unadapted):
            return learning_rate * u
        if not w.matches(fused_qkv):
            return adapted(w.value, u)
        if not u.shape.rank or u.shape[-1] % 3:
            problem = f"it matches {w.name}, whose shape {u.shape} does not end in three equal parts. Narrow it."
            refuse("fused_qkv", list(fused_qkv), problem)
        return tf.concat(list(map(adapted, tf.split(w.value, 3, -1), tf.split(u, 3, -1))), -1)

    def update(w: Parameter, m: tf.Tensor, v: tf.Tensor) -> tuple[tf.Tensor, ...]:
        m, v = moments(w.gradient, m, v, beta1, beta2)
        mean, square = m, v
        if bias_correction:
            mean, square = m / (1 - beta1_power(w.scalars, beta1)), v / (1 - w.scalars["beta2_power"])
        u, decay = mean / (tf.sqrt(square) + epsilon), decay_of(w, weight_decay, exclude_from_weight_decay)
        if decay_first and is_set(decay):
            w = w._replace(value=w.value - learning_rate * decay * w.value)
        else:
            u = plus_decay(u, w, decay)
        return w.value - step(w, u), m, v

    scalars = beta_powers(beta1, beta2) if bias_correction else None
    return UpdateRule(
        "LAMB",
        update,
        {"m": 0.0, "v": 0.0},
        squares=("v",),
        scalars=scalars,
        unfit={**scale_free("m"), **tiny_roots(epsilon, "v")},
    )
