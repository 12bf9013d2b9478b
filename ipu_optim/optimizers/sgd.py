"""Gradient descent, with and without momentum."""

from __future__ import annotations

import tensorflow as tf

from ipu_optim.registry import register
from ipu_optim.spec.changing import ChangingFraction
from ipu_optim.step.rule import Parameter, Scalars, UpdateRule


@register("sgd")
def sgd(learning_rate: tf.Tensor) -> UpdateRule:
    """Gradient descent: `w -= rate * g`."""

    def kernel(g: tf.Tensor, _: Scalars, w: tf.Tensor) -> tf.Operation:
        return tf.raw_ops.ResourceApplyGradientDescent(var=w, alpha=learning_rate, delta=g)

    return UpdateRule("GradientDescent", lambda w: (w.value - learning_rate * w.gradient,), kernel=kernel)


@register("sgdm")
def sgdm(
    learning_rate: tf.Tensor, momentum: ChangingFraction = 0.9, nesterov: bool = False, rate_in_momentum: bool = False
) -> UpdateRule:
    """Momentum as in TensorFlow 1: `a = momentum * a + g`, `w -= rate * a`.

    Args:
        momentum: The share of the accumulator that a step keeps.
        nesterov: Step by `g + momentum * a` instead.
        rate_in_momentum: Accumulate `rate * g`, as Keras does. The two differ once the rate changes.
    """

    def update(w: Parameter, accumulator: tf.Tensor) -> tuple[tf.Tensor, ...]:
        g = learning_rate * w.gradient if rate_in_momentum else w.gradient
        accumulator = momentum * accumulator + g
        step = g + momentum * accumulator if nesterov else accumulator
        return w.value - (step if rate_in_momentum else learning_rate * step), accumulator

    def kernel(g: tf.Tensor, _: Scalars, w: tf.Tensor, accumulator: tf.Tensor) -> tf.Operation:
        return tf.raw_ops.ResourceApplyMomentum(
            var=w, accum=accumulator, lr=learning_rate, grad=g, momentum=momentum, use_nesterov=nesterov
        )

    return UpdateRule("Momentum", update, {"momentum": 0.0}, kernel=None if rate_in_momentum else kernel)
