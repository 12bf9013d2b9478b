"""A Keras optimizer as Graphcore's Keras drives it: gradients for each micro-batch, then one call for each update."""

from __future__ import annotations

import inspect
from typing import Any, Sequence

import tensorflow as tf

from ipu_optim._compat.keras import IS_KERAS_3
from ipu_optim.cpu import _compat
from ipu_optim.cpu._compat import keras_loops
from ipu_optim.cpu._engine import dataflow, watching
from ipu_optim.cpu.eager.backprop import GradientCaptureContext
from ipu_optim.cpu.keras import optimizers
from ipu_optim.cpu.keras._model.extension import extension_of
from ipu_optim.cpu.keras._model.settings import known_keywords
from ipu_optim.cpu.optimizers import GradientAccumulationOptimizerV2

NO_LOSS = "{} has no loss. Give compile one, and give fit the targets that it needs."
_OWN_GRADIENTS = ("get_gradients", "get_grads")
"""Graphcore's Keras leaves the gradients to these methods, which later optimizers lack."""


class Shim(tf.compat.v1.train.Optimizer):
    """A model's optimizer as one of version 1, which pipelines and the accumulating wrapper take."""

    def __init__(self, model: Any, wrapper: Any = None, weights: Sequence[Any] | None = None) -> None:
        super().__init__(use_locking=False, name="keras")
        self._model, self._optimizer = model, wrapper or model.optimizer
        self._other_weights = weights
        self.supports_captured_grads = _takes_captured_gradients(self._optimizer)

    def compute_gradients(self, loss: tf.Tensor, var_list: Any = None, **_: Any) -> list[tuple[Any, tf.Variable]]:
        self._weights = list(self._other_weights or self._model.trainable_weights)
        if loss is None:
            raise ValueError(NO_LOSS.format(self._model.name))
        gradients = _gradients(self._optimizer, loss, self._weights)
        unused = [weight.name for weight, gradient in zip(self._weights, gradients) if gradient is None]
        if unused and not any(hasattr(self._optimizer, name) for name in _OWN_GRADIENTS):
            raise ValueError(
                f"The loss does not depend on {', '.join(unused)}, which Graphcore's Keras refuses. Freeze or remove "
                "that."
            )
        return list(zip(gradients, _plain(self._weights)))

    @_compat.unannotated
    def apply_gradients(
        self, grads_and_vars: Any, global_step: Any = None, name: str | None = None, captured_grads: Any = None
    ) -> Any:
        if self._weights:
            captured = {"captured_grads": captured_grads} if captured_grads and self.supports_captured_grads else {}
            self._optimizer.apply_gradients([(g, w) for (g, _), w in zip(grads_and_vars, self._weights)], **captured)
        return tf.no_op()  # A traced function runs each of its assignments, in their order.


def _takes_captured_gradients(optimizer: Any) -> bool:
    declares_them = "captured_grads" in inspect.getfullargspec(optimizer.apply_gradients).kwonlyargs
    return bool(getattr(optimizer, "supports_captured_grads", declares_them))


def _plain(weights: Sequence[Any]) -> list[tf.Variable]:
    return [_compat.unwrap(weight) for weight in weights]


def _gradients(optimizer: Any, loss: tf.Tensor, weights: list[Any]) -> list[Any]:
    """Later optimizers have no `get_gradients`, so they get what stock Keras would give them."""
    if not weights:
        return []
    if hasattr(optimizer, "get_grads"):  # Keras's wrapper for an optimizer of version 1.
        return [gradient for gradient, _ in optimizer.get_grads(loss, weights)]
    if hasattr(optimizer, "get_gradients"):
        return list(optimizer.get_gradients(loss, weights))
    if IS_KERAS_3:
        return list(tf.gradients(optimizer.scale_loss(loss), _plain(weights)))
    if hasattr(optimizer, "get_scaled_loss"):
        return list(optimizer.get_unscaled_gradients(tf.gradients(optimizer.get_scaled_loss(loss), weights)))
    return list(tf.gradients(loss, weights))


def loss_and_logs(model: Any, x: Any, y: Any, predicted: Any, weight: Any, training: bool) -> tuple[Any, Any]:
    loss, logs = keras_loops.loss_and_logs(model, x, y, predicted, weight, training)
    dataflow.allow_assignments(keras_loops.metric_variables(model))
    return loss, logs


def train_step(model: Any, batch: Any, count: int) -> Any:
    """Take one micro-batch of a model that has no stages, and update at every `count`th. Return the logs."""
    optimizer = Shim(model) if count == 1 else _accumulating(model, count)
    is_stock = not any(hasattr(model.optimizer, name) for name in _OWN_GRADIENTS)
    with GradientCaptureContext() as context:
        if count == 1 and is_stock and not optimizer.supports_captured_grads:
            return model.train_step(batch)
        x, y, weight = keras_loops.unpacked(batch)
        loss, logs = loss_and_logs(model, x, y, keras_loops.forward(model, x, True), weight, True)
        pairs = optimizer.compute_gradients(loss)
    captured = {"captured_grads": context.captured_gradients} if isinstance(optimizer, Shim) else {}
    optimizer.apply_gradients(pairs, **captured)
    return logs


def described(model: Any, count: int = 1, replicas: int = 1, *, is_pipelined: bool = False) -> watching.KerasTraining:
    """Say how a model is about to be trained. One without Graphcore's extensions accumulates nothing."""

    def optimizer_for(weights: Sequence[Any]) -> Any:
        return Shim(model, None, weights) if is_pipelined or count == 1 else _accumulating(model, count, weights)

    if not extension_of(model):
        return watching.KerasTraining(model, optimizer_for)
    settings = extension_of(model).settings
    dtype = settings.gradient_accumulation_optimizer_kwargs.get("dtype")
    dtype = settings.pipelining_kwargs.get("gradient_accumulation_dtype") if is_pipelined else dtype
    method = settings.gradient_accumulation_reduction_method.name
    return watching.KerasTraining(model, optimizer_for, is_pipelined, count, method, dtype, replicas)


def _accumulating(model: Any, count: int, weights: Sequence[Any] | None = None) -> Any:
    extension = extension_of(model)
    settings = extension.settings
    keywords = known_keywords(
        settings.gradient_accumulation_optimizer_kwargs,
        GradientAccumulationOptimizerV2,
        "set_gradient_accumulation_options",
    )
    keywords = {**keywords, "reduction_method": settings.gradient_accumulation_reduction_method}
    is_als = isinstance(model.optimizer, optimizers.ALSOptimizer)
    if not (is_als or settings.use_v2_gradient_accumulation_optimizer):
        return GradientAccumulationOptimizerV2(Shim(model, None, weights), count, **keywords)
    if hasattr(model.optimizer, "get_grads"):
        raise ValueError("use_v2_gradient_accumulation_optimizer needs a Keras optimizer. Turn it off.")
    wrapper = optimizers.ALSGradientAccumulationOptimizer if is_als else optimizers.GradientAccumulationOptimizer
    arguments = model.optimizer, count, keywords
    if extension.accumulator[0] != arguments:
        with tf.init_scope():
            extension.accumulator = arguments, wrapper(model.optimizer, count, **keywords)
    return Shim(model, extension.accumulator[1], weights)
