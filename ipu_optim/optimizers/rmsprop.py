"""RMSProp."""

from __future__ import annotations

import itertools

import tensorflow as tf

from ipu_optim.optimizers._shared import is_set, tiny_roots
from ipu_optim.registry import register
from ipu_optim.schema import Fraction, NonNegative, Positive
from ipu_optim.spec.changing import ChangingFraction
from ipu_optim.step.rule import Parameter, UpdateRule


@register("rmsprop")
def rmsprop(
    learning_rate: tf.Tensor,
    decay: Fraction = 0.9,
    momentum: ChangingFraction = 0.0,
    epsilon: Positive = 1e-10,
    centered: bool = False,
    initial_mean_square: NonNegative = 1.0,
    epsilon_inside_root: bool = True,
    rate_in_momentum: bool = True,
) -> UpdateRule:
    """RMSProp as in TensorFlow 1: `a = momentum * a + rate * g / sqrt(rms + epsilon)`, `w -= a`.

    Args:
        decay: The decay of `rms`, the mean squared gradient. Keras calls it rho.
        momentum: The share of the last step that the next one keeps.
        epsilon: Keeps the denominator above zero.
        centered: Subtract the squared mean gradient from `rms`.
        initial_mean_square: Where `rms` starts. Keras starts it at 0.
        epsilon_inside_root: If false, add epsilon to the root, as Keras 2 does without momentum.
        rate_in_momentum: If false, apply the rate after the momentum, as PyTorch does.
    """
    slots = {"rms": initial_mean_square, **({"mg": 0.0} if centered else {})}
    slots.update({"momentum": 0.0} if is_set(momentum) else {})

    def update(w: Parameter, *values: tf.Tensor) -> tuple[tf.Tensor, ...]:
        state = dict(zip(slots, values))
        spread = state["rms"] = decay * state["rms"] + (1 - decay) * tf.square(w.gradient)
        if centered:
            state["mg"] = decay * state["mg"] + (1 - decay) * w.gradient
            spread = tf.maximum(spread - tf.square(state["mg"]), 0.0)  # Rounding can take it below zero.
        root = tf.sqrt(spread + epsilon) if epsilon_inside_root else tf.sqrt(spread) + epsilon
        step = (learning_rate * w.gradient if rate_in_momentum else w.gradient) / root
        if is_set(momentum):
            step = state["momentum"] = momentum * state["momentum"] + step
        return (w.value - (step if rate_in_momentum else learning_rate * step), *state.values())

    unfit = tiny_roots(epsilon**0.5, "rms", least="1e-12") if epsilon_inside_root else tiny_roots(epsilon, "rms")
    if centered:
        reason = "centered takes the difference of rms and mg, which 16 bits lose. Leave both out of state_dtype."
        unfit.update(dict.fromkeys(itertools.product(("rms", "mg"), ("float16", "bfloat16")), reason))
    return UpdateRule("RMSProp", update, slots, squares=("rms",), unfit=unfit)
