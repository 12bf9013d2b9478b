"""The step as a `tf.compat.v1.train.Optimizer`, the one kind that every pipeline accepts."""

from __future__ import annotations

from typing import Any, Iterable

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.adapters.context import find_context
from ipu_optim.step import applying, gradients, variables
from ipu_optim.step.context import UpdateContext
from ipu_optim.step.hyperparameters import Supplied
from ipu_optim.step.state import OptimizerState


class StepOptimizer(tf.compat.v1.train.Optimizer):
    """`compute_gradients` returns scaled gradients, and `apply_gradients` expects them."""

    def __init__(self, state: OptimizerState, supplied: Supplied, in_pipeline: bool) -> None:
        super().__init__(use_locking=False, name="ipu_optim")
        self._state, self._supplied, self._in_pipeline = state, supplied, in_pipeline
        self.spec, self._options = state.spec, state.spec.options
        _compat.track(self, "step", state.owner)

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        """Return what to differentiate, for programs that take gradients with a tape of their own."""
        return self._scaled(loss, find_context(self._options))

    def compute_gradients(self, loss: Any, var_list: Any = None, *args: Any, **kwargs: Any) -> list[Any]:
        context = find_context(self._options)
        var_list = self._options.var_list if var_list is None else var_list
        if callable(loss):
            with tf.GradientTape() as tape:
                scaled = self._scaled(loss(), context)
            weights = _some(variables.select(var_list, lambda: variables.unfrozen(tape.watched_variables())))
            pairs = list(zip(tape.gradient(scaled, weights, kwargs.get("grad_loss")), weights))
        else:
            weights = _some(variables.select(var_list, variables.trainable))
            if self._in_pipeline:  # No weight changes meanwhile, and a gate keeps unused gradients alive.
                kwargs.setdefault("gate_gradients", self.GATE_NONE)
            pairs = super().compute_gradients(self._scaled(loss, context), weights, *args, **kwargs)
            if self._in_pipeline and var_list is not self._options.var_list:
                pairs = gradients.without_unused(pairs, self._options)
        self._state.step().used_scales.bind(
            [_compat.unwrap(weight) for gradient, weight in pairs if gradient is not None]
        )
        if self._options.weighted:
            pairs.append(self._weight_pair(context))
        if context.synchronous_replicas:
            if self._in_pipeline or tf.inside_function():
                raise ValueError(
                    "SyncReplicasOptimizer hands out one token per Session.run, so it cannot work inside a "
                    "pipeline or a loop. Use it on optimizer().minimize in a plain graph, or ipu_optim.connect()."
                )
            # Its accumulators add in the gradient's dtype, and average a sparse row over those who sent it.
            pairs = [(g if g is None else gradients.densified(g, weight), weight) for g, weight in pairs]
        return pairs

    @_compat.unannotated
    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: str | None = None
    ) -> tf.Operation:
        with tf.compat.v1.name_scope(name, self.get_name()):
            step, context = self._state.step(), find_context(self._options, in_pipeline=self._in_pipeline)
            summed = context.accumulation or context.synchronous_replicas
            if self._options.weighted and not summed:  # A tape has no such pair, and a wrapper may have unscaled it.
                others = [pair for pair in grads_and_vars if pair[1] is not step.token_count_variable]
                grads_and_vars = [*others, self._weight_pair(context)]
            if step.changes_loss and not step.has_seen_loss:
                raise ValueError(
                    "These gradients are of the plain loss, but the step expects them scaled or weighted. Use "
                    "minimize or compute_gradients, or differentiate optimizer.scale_loss(loss)."
                )
            return applying.apply_gradients(self._state, grads_and_vars, self._supplied, global_step, context)

    def _scaled(self, loss: tf.Tensor, context: UpdateContext) -> tf.Tensor:
        return self._state.step().scale_loss(loss, self._supplied.get("weight"), wrapper_scales=context.wrapper_scales)

    def _weight_pair(self, context: UpdateContext) -> tuple[tf.Tensor, tf.Variable]:
        weight = tf.reshape(tf.cast(self._supplied["weight"], tf.float32), [])
        return context.target.as_gradient(weight), self._state.step().token_count_variable

    def get_slot_names(self) -> list[str]:
        return []  # The function has them, and a checkpoint must meet each only once.

    def get_slot(self, var: Any, name: str) -> tf.Variable | None:
        return self._state.slot(var, name)

    def variables(self) -> list[tf.Variable]:
        return self._state.variables()


def _some(weights: list[tf.Variable]) -> list[tf.Variable]:
    if not weights:
        raise ValueError(
            "The model has no trainable variable, so there is nothing to optimize. Use variables in its "
            "stages, or leave the optimizer out to run inference."
        )
    return weights
