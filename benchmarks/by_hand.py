"""The same work in plain TensorFlow, in the fastest forms that we know."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf

import ipu_optim
from benchmarks import device, workloads
from benchmarks.timing import Contestant
from benchmarks.workloads import BETA1, BETA2, RATE
from ipu_optim._compat import unannotated


def _fused_adam(weights: Sequence[tf.Variable], epsilon: float) -> Callable[[Sequence[tf.Tensor]], tf.Tensor]:
    slots = [[tf.Variable(lambda w=w: tf.zeros(w.shape)) for _ in "mv"] for w in weights]
    step = tf.Variable(0.0)

    def apply(gradients: Sequence[tf.Tensor]) -> tf.Tensor:
        t = step.assign_add(1.0)
        constants = {"beta1_power": BETA1**t, "beta2_power": BETA2**t, "beta1": BETA1, "beta2": BETA2}
        for w, (m, v), g in zip(weights, slots, gradients):
            tf.raw_ops.ResourceApplyAdam(
                var=w.handle, m=m.handle, v=v.handle, grad=g, lr=RATE, epsilon=epsilon, **constants
            )
        return tf.constant(True)

    return apply


def _unscaling_and_clipping(gradients: Sequence[tf.Tensor], scale: float, limit: float) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the true norm, from one pass, and one factor that both unscales and clips."""
    norm = tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(gradient) for gradient in gradients])) / scale
    return norm, limit / tf.maximum(norm, limit) / scale


def update(work: workloads.Update) -> Contestant:
    def build() -> tuple[device.Program, Sequence[tf.Variable]]:
        weights, stored = ([tf.Variable(x) for x in arrays] for arrays in (work.weights, work.scaled_gradients))
        adam = _fused_adam(weights, work.epsilon)

        def program() -> None:
            gradients = [gradient.read_value() for gradient in stored]
            norm, factor = _unscaling_and_clipping(gradients, work.loss_scale, work.clip_norm)
            tf.cond(tf.math.is_finite(norm), lambda: adam([g * factor for g in gradients]), lambda: tf.constant(False))

        return program, weights

    return as_function(build) if ipu_optim.backend() == "cpu" else device.contestant(1, build)


def as_function(build: Callable[[], tuple[device.Program, Sequence[tf.Variable]]]) -> Contestant:
    """Run a program on the host, without the fallback."""
    program, weights = build()

    def run() -> None:
        program()

    return Contestant(tf.function(run, autograph=False), lambda: weights)


def training(work: workloads.Training) -> Contestant:
    """Loops on the host, which fetch a whole window at once and carry the gradients' sums as loop values."""
    with tf.device("/device:CPU:0"):
        weights = [tf.Variable(weight) for weight in work.weights]
        adam, windows = _fused_adam(weights, work.epsilon), iter(work.dataset().batch(work.count, drop_remainder=True))

    def update(done: tf.Tensor) -> list[tf.Tensor]:
        features, labels = next(windows)
        values = [weight.read_value() for weight in weights]

        def gradients(index: Any) -> list[tf.Tensor]:
            loss = workloads.cross_entropy(workloads.dense_layers(features[index], values, last=True), labels[index])
            return tf.gradients(loss / work.count, values)

        def add(index: tf.Tensor, sums: list[tf.Tensor]) -> list[Any]:
            return [index + 1, [total + gradient for total, gradient in zip(sums, gradients(index))]]

        if work.count == 1:
            adam(gradients(0))
        else:
            adam(tf.while_loop(lambda index, _: index < work.count, add, [0, [tf.zeros(w.shape) for w in weights]])[1])
        return [done + 1]

    @tf.function(autograph=False)
    def run() -> None:
        with tf.device("/device:CPU:0"):
            tf.while_loop(lambda done: done < work.updates, update, [0], parallel_iterations=1)

    return Contestant(run, lambda: weights)


class _UnscalingAdam(tf.compat.v1.train.AdamOptimizer):
    def __init__(self, scale: float, limit: float) -> None:
        super().__init__(RATE)
        self._scale, self._limit = scale, limit

    @unannotated
    def apply_gradients(self, grads_and_vars: Any, global_step: Any = None, name: str | None = None) -> Any:
        gradients, weights = zip(*grads_and_vars)
        _, factor = _unscaling_and_clipping(gradients, self._scale, self._limit)
        return super().apply_gradients([(g * factor, w) for g, w in zip(gradients, weights)], global_step, name)


def optimizer_function(
    weights: Sequence[tf.Variable],
    count: int = 1,
    loss_scale: float = 1.0,
    clip_norm: float | None = None,
    **gradient_options: Any,
) -> Callable[..., Any]:
    """Return stock Adam as Graphcore's programs give it. With `clip_norm` it also scales the loss and averages."""
    adam = _UnscalingAdam(loss_scale * count, clip_norm) if clip_norm else tf.compat.v1.train.AdamOptimizer(RATE)

    def function(loss: tf.Tensor, *_: tf.Tensor) -> Any:
        scaled = loss * loss_scale if clip_norm else loss
        return ipu_optim.ipu.pipelining_ops.OptimizerFunctionOutput(adam, scaled, (weights,), gradient_options)

    return function
