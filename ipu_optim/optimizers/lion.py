"""Lion (Chen et al., 2023)."""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from ipu_optim.optimizers._shared import decay_of, plus_decay, scale_free
from ipu_optim.registry import register
from ipu_optim.schema import Fraction
from ipu_optim.spec.changing import ChangingFraction, ChangingNumber
from ipu_optim.step.rule import Parameter, UpdateRule


@register("lion")
def lion(
    learning_rate: tf.Tensor,
    weight_decay: ChangingNumber,
    exclude_from_weight_decay: Sequence[str],
    beta1: ChangingFraction = 0.9,
    beta2: Fraction = 0.99,
) -> UpdateRule:
    """Lion: `w -= rate * (sign(beta1 * m + (1 - beta1) * g) + weight_decay * w)`, with half of Adam's state.

    Every element moves by the whole rate, so start from a third to a tenth of AdamW's, and as much more decay.

    Args:
        beta1: The share of `m`, the mean of the earlier gradients, in the step's direction.
        beta2: The decay of `m`.
    """

    def update(w: Parameter, m: tf.Tensor) -> tuple[tf.Tensor, ...]:
        direction = tf.sign(beta1 * m + (1 - beta1) * w.gradient)
        step = plus_decay(direction, w, decay_of(w, weight_decay, exclude_from_weight_decay))
        return w.value - learning_rate * step, beta2 * m + (1 - beta2) * w.gradient

    return UpdateRule("Lion", update, {"m": 0.0}, unfit=scale_free("m"))
