"""Muon (Jordan et al., 2024), with AdamW for the weights that are not matrices."""

from __future__ import annotations

from typing import Any, Sequence

import msgspec
import tensorflow as tf
from typing_extensions import Annotated, Literal

from ipu_optim.optimizers._shared import beta1_power, beta_powers, decay_of, moments, plus_decay, tiny_roots
from ipu_optim.registry import register
from ipu_optim.schema import Fraction, NonNegative, Positive
from ipu_optim.spec.changing import ChangingFraction, ChangingNumber
from ipu_optim.spec.slots import Slot
from ipu_optim.step.clipping import norm
from ipu_optim.step.rule import Parameter, UpdateRule

Iterations = Annotated[int, msgspec.Meta(ge=1, lt=100)]

_QUINTIC = 3.4445, -4.7750, 2.0315
"""Steep at 0, so that five iterations take all but the tiniest singular values to between 0.7 and 1.2."""
_LEAST_NORM = 1e-7
"""Momentum that has faded below this is no longer blown up to a full step."""


@register("muon")
def muon(
    learning_rate: tf.Tensor,
    weight_decay: ChangingNumber,
    exclude_from_weight_decay: Sequence[str],
    momentum: ChangingFraction = 0.95,
    nesterov: bool = True,
    ns_steps: Iterations = 5,
    scaling: Literal["original", "match_rms_adamw"] = "original",
    adam_rate_scale: NonNegative = 1.0,
    beta1: ChangingFraction = 0.9,
    beta2: Fraction = 0.999,
    epsilon: Positive = 1e-8,
) -> UpdateRule:
    """Muon: a matrix steps along its momentum, with the singular values brought near 1. Other weights get AdamW.

    A matrix is any weight with two axes, inputs first. Embeddings and the output layer usually train better in a group
    with `optimizer: adamw`. This is PyTorch's Muon and AdamW, but for iterating in float32 and not in bfloat16.

    Args:
        momentum: The decay of a matrix's mean gradient.
        nesterov: Mix the gradient into that mean once more for the step.
        ns_steps: The number of Newton-Schulz iterations. Each costs three matrix products.
        scaling: original multiplies a matrix's step by `sqrt(max(1, outputs / inputs))`. match_rms_adamw multiplies
            it by `0.2 * sqrt(max(inputs, outputs))`, so that AdamW's rate and decay carry over.
        adam_rate_scale: The rate of the other weights, as a multiple of the matrices'.
        beta1: For the other weights, the decay of `m`, the mean gradient.
        beta2: For those, the decay of `v`, the mean squared gradient.
        epsilon: Added to the root of `v`, after its correction.
    """

    def update(w: Parameter, mean: Any, m: Any, v: Any) -> tuple[Any, ...]:
        if mean is None:
            m, v = moments(w.gradient, m, v, beta1, beta2)
            root = tf.sqrt(v / (1 - w.scalars["beta2_power"])) + epsilon
            rate, direction = learning_rate * adam_rate_scale, m / (1 - beta1_power(w.scalars, beta1)) / root
        else:
            mean = momentum * mean + (1 - momentum) * w.gradient
            ahead = momentum * mean + (1 - momentum) * w.gradient if nesterov else mean
            inputs, outputs = (max(size, 1) for size in w.value.shape)
            scale = max(1, outputs / inputs) ** 0.5 if scaling == "original" else 0.2 * max(inputs, outputs) ** 0.5
            rate, direction = learning_rate, scale * _orthogonalized(ahead, ns_steps)
        step = plus_decay(direction, w, decay_of(w, weight_decay, exclude_from_weight_decay))
        return w.value - rate * step, mean, m, v

    of_matrices = Slot(shape=lambda shape: shape if len(shape) == 2 else None)
    of_others = Slot(shape=lambda shape: None if len(shape) == 2 else shape)
    slots = {"momentum": of_matrices, "m": of_others, "v": of_others}
    return UpdateRule(
        "Muon", update, slots, squares=("v",), scalars=beta_powers(beta1, beta2), unfit=tiny_roots(epsilon, "v")
    )


def _orthogonalized(x: tf.Tensor, iterations: int) -> tf.Tensor:
    """Apply the quintic to each singular value, through the smaller of the two Gram matrices."""
    (a, b, c), tall = _QUINTIC, x.shape[0] > x.shape[1]
    x = x / tf.maximum(norm(x), _LEAST_NORM)
    for _ in range(iterations):
        gram = tf.matmul(x, x, transpose_a=tall, transpose_b=not tall)
        factor = b * gram + c * tf.matmul(gram, gram)
        x = a * x + (tf.matmul(x, factor) if tall else tf.matmul(factor, x))
    return x
