"""The order of a step."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import tensorflow as tf

from ipu_optim import replicas
from ipu_optim.spec import rate
from ipu_optim.spec.options import Options
from ipu_optim.step import clipping, variables
from ipu_optim.step.algorithm import Algorithm
from ipu_optim.step.counters import Counters
from ipu_optim.step.store import Store
from ipu_optim.step.update import Update
from ipu_optim.target import only_if, require_visible_overflow

Supplied = Mapping[str, Any]
"""The last stage's outputs, by the names that the `outputs` option gives them."""


class Step:
    """The step and its state, in one graph or in the eager context."""

    def __init__(self, algorithm: Algorithm, options: Options, store: Store) -> None:
        self.options, self.store = options, store
        self.counters = Counters(options, store)
        self.update = Update(algorithm, options, store)
        # Only gradients are accumulated over micro-batches, so the weights' total travels as this one's.
        self.weight_total = store._keep("weight", variables.create("ipu_optim/weight")) if options.weighted else None
        self.changes_loss = options.weighted or options.loss_scale != 1
        self.has_seen_loss = False

    def scale_loss(self, loss: tf.Tensor, weight: Any = None, scaled: bool = True) -> tf.Tensor:
        """Return what to differentiate for one micro-batch."""
        self.has_seen_loss = True
        if weight is not None:
            loss = tf.cast(loss, tf.float32) * tf.stop_gradient(tf.cast(weight, tf.float32))
        if scaled and (self.options.dynamic_scale or self.options.loss_scale != 1):
            loss = tf.cast(loss, tf.float32) * self.counters.loss_scale()
        return loss

    def apply(
        self,
        gradients: Sequence[tf.Tensor],
        weights: Sequence[tf.Variable],
        supplied: Supplied,
        global_steps: Sequence[tf.Variable],
        engine: replicas.Replicas,
        scaled: bool = True,
    ) -> tf.Operation:
        """Make one update from one replica's float32 sums of scaled gradients.

        With a weight output, the last gradient is the weights' total.
        """
        options = self.options

        # Average over replicas, in one exchange. A rate from the last stage may come from each replica's data.
        learning_rate = self._scheduled_rate(supplied)
        if "learning_rate" in supplied or "global_step" in supplied:
            *gradients, learning_rate = engine.mean([*gradients, learning_rate])
        else:
            gradients = engine.mean(gradients)

        # Unscale: so far only a factor, which waits for the clipping factor to save a pass over the gradients.
        scale = self.counters.loss_scale() if scaled else 1.0
        if options.weighted:
            *gradients, total = gradients
            informative = tf.not_equal(total, 0.0)
            factor = 1 / (scale * tf.where(informative, total, 1.0))  # An IPU may be set to stop at a division by 0.
        else:
            factor, informative = 1 / (scale * options.divisor), None

        # Check. The norm is finite only if every element is, on every replica.
        norm = factor * clipping.norm(*gradients) if options.skips or options.clip_norm else None
        finite = tf.math.is_finite(norm) if options.skips else None
        conditions = [c for c in (finite, informative) if c is not None]
        applied = tf.reduce_all(conditions) if conditions else None

        # Clip, and update.
        if options.clip_norm:
            factor = factor * clipping.shrinkage(norm, options.clip_norm)
        learning_rate = self._scaled_by_replicas(learning_rate, engine)
        function = self.update.function_for(weights)

        def update() -> tf.Tensor:
            return function(learning_rate, tf.convert_to_tensor(factor), *gradients)

        done = update() if applied is None else only_if(applied, update, function.captured_inputs)

        # Count.
        with tf.control_dependencies([done]):
            counted = self.counters.count(applied, learning_rate, norm, global_steps)
            if options.dynamic_scale and scaled:
                require_visible_overflow()
                counted += self.counters.rescale(scale, finite, informative)
        return tf.group(counted)

    def _scheduled_rate(self, supplied: Supplied) -> tf.Tensor:
        options = self.options
        if "learning_rate" in supplied:
            value = tf.cast(supplied["learning_rate"], tf.float32)
        else:
            step = supplied.get("global_step", self.counters.metrics["applied_steps"])
            step = tf.convert_to_tensor(step)
            value = rate.on_device(options, step + options.first_step if options.first_step else step)
        return tf.reshape(value, [])

    def _scaled_by_replicas(self, value: tf.Tensor, engine: replicas.Replicas) -> tf.Tensor:
        options = self.options
        if options.replicas or options.scale_learning_rate != "none":
            count = replicas.checked_count(engine, options.replicas)
            value = value * count ** {"none": 0.0, "linear": 1.0, "sqrt": 0.5}[options.scale_learning_rate]
        return value
