"""Schedule-free AdamW (Defazio et al., 2024)."""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from ipu_optim.optimizers._shared import decay_of, plus_decay, quotient, tiny_roots
from ipu_optim.registry import register
from ipu_optim.schema import Fraction, NonNegative, Positive
from ipu_optim.spec.changing import ChangingFraction, ChangingNumber
from ipu_optim.state.names import AVERAGE_OFFSET
from ipu_optim.step.moving_average import averaging
from ipu_optim.step.rule import Parameter, Scalars, UpdateRule


@register("schedule_free_adamw")
@averaging
def schedule_free_adamw(
    learning_rate: tf.Tensor,
    weight_decay: ChangingNumber,
    exclude_from_weight_decay: Sequence[str],
    beta1: ChangingFraction = 0.9,
    beta2: Fraction = 0.999,
    epsilon: Positive = 1e-8,
    weight_lr_power: NonNegative = 2.0,
) -> UpdateRule:
    """Schedule-free AdamW: `z -= rate * (g / (sqrt(v) + epsilon) + weight_decay * w)`, `x` is the mean of all `z`.

    The weights are `w = beta1 * x + (1 - beta1) * z`. The model to evaluate is `x`, which `averaged_weights()` swaps
    in. The rate needs a warm-up, and no decay.

    Args:
        beta1: How far the weights are from `z` toward `x`. It acts as momentum does.
        beta2: The decay of `v`, the mean squared gradient.
        epsilon: Added to the root of `v`, after its correction.
        weight_lr_power: Each `z` counts in `x` by this power of the largest rate so far, so the warm-up counts little.
    """

    def largest_rate(scalars: Scalars) -> tf.Tensor:
        return tf.maximum(scalars["largest_rate"], learning_rate)

    def importance(scalars: Scalars) -> tf.Tensor:
        return largest_rate(scalars) ** weight_lr_power

    def total_importance(scalars: Scalars) -> tf.Tensor:
        return scalars["total_importance"] + importance(scalars)

    # The slot is x - w, and not z. It starts at zero whatever is loaded into the weight, and it is small, so that
    # 16 bits can hold it. z - x follows from it and from the beta1 that placed the weight.
    def update(w: Parameter, offset: tf.Tensor, v: tf.Tensor) -> tuple[tf.Tensor, ...]:
        v = v + (tf.square(w.gradient) - v) * (1 - tf.constant(beta2))
        direction = w.gradient / (tf.sqrt(v / (1 - w.scalars["beta2_power"])) + epsilon)
        step = plus_decay(direction, w, decay_of(w, weight_decay, exclude_from_weight_decay))
        gap = offset / (w.scalars["last_beta1"] - 1) - learning_rate * step
        share = quotient(importance(w.scalars), total_importance(w.scalars))
        new_offset = (beta1 - 1) * (1 - share) * gap
        return w.value + (offset - new_offset + share * gap), new_offset, v

    scalars = {
        "beta2_power": (beta2, lambda scalars: scalars["beta2_power"] * beta2),
        "last_beta1": (0.0, lambda _: tf.convert_to_tensor(beta1, tf.float32)),
        "largest_rate": (0.0, largest_rate),
        "total_importance": (0.0, total_importance),
    }
    return UpdateRule(
        "ScheduleFreeAdamW",
        update,
        {AVERAGE_OFFSET: 0.0, "v": 0.0},
        squares=("v",),
        scalars=scalars,
        unfit=tiny_roots(epsilon, "v"),
    )
