"""LARS (You et al., 2017)."""

from __future__ import annotations

from typing import Optional, Sequence

import tensorflow as tf
from typing_extensions import Literal

from ipu_optim.optimizers._shared import decay_of, plus_decay, quotient, scale_free, trust_ratio
from ipu_optim.registry import register
from ipu_optim.schema import NonNegative, Patterns, Positive, refuse
from ipu_optim.spec.changing import ChangingFraction, ChangingNumber
from ipu_optim.step.clipping import norm
from ipu_optim.step.rule import Parameter, UpdateRule


@register("lars")
def lars(
    learning_rate: tf.Tensor,
    weight_decay: ChangingNumber,
    exclude_from_weight_decay: Sequence[str],
    momentum: ChangingFraction = 0.9,
    trust_coefficient: Positive = 0.001,
    epsilon: NonNegative = 0.0,
    nesterov: bool = False,
    rate_in_momentum: bool = True,
    denominator: Literal["norm_of_sum", "sum_of_norms"] = "norm_of_sum",
    exclude_from_layer_adaptation: Optional[Patterns] = None,
    gradient_decay: NonNegative = 0.0,
    exclude_from_gradient_decay: Patterns = (),
) -> UpdateRule:
    """LARS: momentum on `u = g + weight_decay * w`, at `rate * trust_coefficient * norm(w) / norm(u)`.

    Args:
        momentum: The share of the accumulator that a step keeps.
        trust_coefficient: Called eeta in Model Garden and in Graphcore's CNNs.
        epsilon: Added to the denominator.
        nesterov: Use Nesterov momentum.
        rate_in_momentum: Adapt the rate before momentum. If false, adapt it to the step that momentum gives.
        denominator: norm_of_sum is Model Garden's `norm(u)`. sum_of_norms is Graphcore's
            `norm(g) + weight_decay * norm(w)`.
        exclude_from_layer_adaptation: Weights that keep the plain rate. Unset, those excluded from decay.
        gradient_decay: Add this times `w` to `g` before anything else, as Graphcore's TensorFlow 1 CNNs do.
        exclude_from_gradient_decay: Weights that `gradient_decay` spares.
    """
    if denominator == "sum_of_norms" and not rate_in_momentum:
        refuse("denominator", denominator, "it needs rate_in_momentum. Remove one of the two settings.")
    unadapted = exclude_from_weight_decay if exclude_from_layer_adaptation is None else exclude_from_layer_adaptation

    def adapted(u: tf.Tensor, w: Parameter, decay: float | tf.Tensor) -> tf.Tensor:
        if w.matches(unadapted):
            return learning_rate * u
        size, length = norm(w.value), norm(u if denominator == "norm_of_sum" else w.gradient)
        total = length if denominator == "norm_of_sum" else length + decay * size
        return learning_rate * trust_ratio(size, length, trust_coefficient * quotient(size, total + epsilon)) * u

    def update(w: Parameter, accumulator: tf.Tensor) -> tuple[tf.Tensor, ...]:
        w = w._replace(gradient=plus_decay(w.gradient, w, decay_of(w, gradient_decay, exclude_from_gradient_decay)))
        decay = decay_of(w, weight_decay, exclude_from_weight_decay)
        u = plus_decay(w.gradient, w, decay)
        u = adapted(u, w, decay) if rate_in_momentum else u
        accumulator = momentum * accumulator + u
        step = u + momentum * accumulator if nesterov else accumulator
        return w.value - (step if rate_in_momentum else adapted(step, w, decay)), accumulator

    return UpdateRule("LARS", update, {"momentum": 0.0}, unfit=None if rate_in_momentum else scale_free("momentum"))
