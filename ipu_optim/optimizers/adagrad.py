"""Adagrad (Duchi et al., 2011)."""

from __future__ import annotations

import tensorflow as tf

from ipu_optim.optimizers._shared import quotient, tiny_roots
from ipu_optim.registry import register
from ipu_optim.schema import NonNegative
from ipu_optim.step.rule import Parameter, UpdateRule


@register("adagrad")
def adagrad(
    learning_rate: tf.Tensor, initial_accumulator_value: NonNegative = 0.1, epsilon: NonNegative = 0.0
) -> UpdateRule:
    """Adagrad: `a += g^2`, `w -= rate * g / (sqrt(a) + epsilon)`.

    Args:
        initial_accumulator_value: Where `a` starts.
        epsilon: Added to the root. TensorFlow 1 has none, and Keras has 1e-7.
    """

    def update(w: Parameter, total: tf.Tensor) -> tuple[tf.Tensor, ...]:
        total = total + tf.square(w.gradient)
        return w.value - learning_rate * quotient(w.gradient, tf.sqrt(total) + epsilon), total

    slots = {"sum_of_squares": initial_accumulator_value}
    unfit = tiny_roots(initial_accumulator_value**0.5 + epsilon, *slots)
    return UpdateRule("Adagrad", update, slots, squares=tuple(slots), unfit=unfit)
