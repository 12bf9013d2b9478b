"""The step as a `tf.compat.v1.train.Optimizer`, the one kind that every pipeline accepts."""

from __future__ import annotations

import warnings
from typing import Any, Callable, Iterable

import tensorflow as tf

from ipu_optim._compat import unannotated, unfrozen
from ipu_optim.errors import ConfigWarning
from ipu_optim.replicas import parameter_servers
from ipu_optim.step import gradients as intake
from ipu_optim.step import variables
from ipu_optim.step.step import Step, Supplied
from ipu_optim.step.store import Store
from ipu_optim.target import as_gradient, enclosing_accumulation


class StepOptimizer(tf.compat.v1.train.Optimizer):
    """`compute_gradients` returns scaled gradients, and `apply_gradients` expects them."""

    def __init__(self, store: Store, step: Callable[[], Step], supplied: Supplied, in_pipeline: bool) -> None:
        super().__init__(use_locking=False, name="ipu_optim")
        self._store, self._step, self._supplied, self._in_pipeline = store, step, supplied, in_pipeline
        self._track_trackable(store, "step")

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        """Return what to differentiate, for programs that take gradients with a tape of their own."""
        step = self._step()
        if (
            tf.TensorShape(getattr(loss, "shape", ())).num_elements() not in (1, None)
            and step.options.reduction != "sum"
        ):
            message = f"A loss of shape {loss.shape} is summed, so the update grows with the batch. Take its mean."
            warnings.warn(message, ConfigWarning, stacklevel=2)
        return step.scale_loss(loss, self._supplied.get("weight"), intake.scales_loss(step))

    def compute_gradients(self, loss: Any, var_list: Any = None, *args: Any, **kwargs: Any) -> list[Any]:
        step = self._step()
        var_list = step.options.var_list if var_list is None else var_list
        if callable(loss):
            with tf.GradientTape() as tape:
                scaled = self.scale_loss(loss())
            weights = _some(variables.select(var_list, lambda: unfrozen(tape.watched_variables())))
            pairs = list(zip(tape.gradient(scaled, weights, kwargs.get("grad_loss")), weights))
        else:
            weights = _some(variables.select(var_list, variables.trainable))
            if self._in_pipeline:  # No weight changes meanwhile, and a gate keeps unused gradients alive.
                kwargs.setdefault("gate_gradients", self.GATE_NONE)
            pairs = super().compute_gradients(self.scale_loss(loss), weights, *args, **kwargs)
        if step.options.weighted:
            pairs.append(self._weight_pair(step))
        if parameter_servers.synchronous_replicas():
            if self._in_pipeline or tf.inside_function():
                raise ValueError(
                    "SyncReplicasOptimizer hands out one token per Session.run, so it cannot work inside a "
                    "pipeline or a loop. Use it on optimizer().minimize in a plain graph, or ipu_optim.connect()."
                )
            # Its accumulators add in the gradient's dtype, and average a sparse row over those who sent it.
            pairs = [(g if g is None else intake.densified(g, weight), weight) for g, weight in pairs]
        return pairs

    @unannotated
    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: str | None = None
    ) -> tf.Operation:
        with tf.compat.v1.name_scope(name, self.get_name()):
            step = self._step()
            summed = self._in_pipeline or enclosing_accumulation() or parameter_servers.synchronous_replicas()
            if step.options.weighted and not summed:  # A tape has no such pair, and a wrapper may have unscaled it.
                others = [pair for pair in grads_and_vars if pair[1] is not step.weight_total]
                grads_and_vars = [*others, self._weight_pair(step)]
            if step.changes_loss and not step.has_seen_loss:
                raise ValueError(
                    "These gradients are of the plain loss, but the step expects them scaled or weighted. Use "
                    "minimize or compute_gradients, or differentiate optimizer.scale_loss(loss)."
                )
            return intake.apply_gradients(step, grads_and_vars, self._supplied, global_step, self._in_pipeline)

    def _weight_pair(self, step: Step) -> tuple[tf.Tensor, tf.Variable]:
        return as_gradient(tf.reshape(tf.cast(self._supplied["weight"], tf.float32), [])), step.weight_total

    def get_slot_names(self) -> list[str]:
        return []  # The store has them, and a checkpoint must meet each only once.

    def get_slot(self, var: Any, name: str) -> tf.Variable | None:
        return self._store.get_slot(var, name)

    def variables(self) -> list[tf.Variable]:
        return self._store.variables()


def _some(weights: list[tf.Variable]) -> list[tf.Variable]:
    if not weights:
        raise ValueError(
            "The model has no trainable variable, so there is nothing to optimize. Use variables in its "
            "stages, or leave the optimizer out to run inference."
        )
    return weights
