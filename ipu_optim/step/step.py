"""The order of a step."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence

import tensorflow as tf

from ipu_optim import replicas
from ipu_optim.spec import rate
from ipu_optim.spec.specification import Spec
from ipu_optim.step import accumulation, clipping
from ipu_optim.step.counters import Counters
from ipu_optim.step.gradients import Gradients
from ipu_optim.step.store import Store
from ipu_optim.step.surroundings import Surroundings
from ipu_optim.step.update import Update
from ipu_optim.step.windows import CARRIER, Windows
from ipu_optim.targets import Accumulation, Target, skipping

Supplied = Mapping[str, Any]
"""The last stage's outputs, by the names that the `outputs` option gives them."""


class Setting(NamedTuple):
    """Where one update takes place."""

    around: Surroundings
    engine: replicas.Replicas
    global_steps: Sequence[tf.Variable]


class Step:
    """The step and its variables, in one graph or in the eager context."""

    def __init__(self, spec: Spec, store: Store) -> None:
        options = self.options = spec.options
        self._store = store
        self.counters = Counters(options, store)
        self.update = Update(spec, store)
        # To average by token count, the update needs the total over all micro-batches. A pipeline sums only
        # gradients, so each count is passed as the gradient of this dummy variable.
        self.carrier = store.scalar(CARRIER) if options.weighted else None
        self.windows = Windows(options, store, self.counters, self.carrier)
        self.changes_loss = options.weighted or options.loss_scale != 1
        self.has_seen_loss = False

    def scale_loss(self, loss: tf.Tensor, weight: Any = None, *, wrapper_scales: bool = False) -> tf.Tensor:
        """Return what to differentiate for one micro-batch."""
        self.has_seen_loss = True
        if weight is not None:
            loss = tf.cast(loss, tf.float32) * tf.stop_gradient(tf.cast(weight, tf.float32))
        if self.options.loss_scale != 1 and not wrapper_scales:
            loss = tf.cast(loss, tf.float32) * self.counters.loss_scale()
        return loss

    def function_for(self, weights: Sequence[tf.Variable], target: Target, outside: Accumulation | None = None) -> Any:
        """Return the update of these weights, and create its state if need be. Do that outside any branch."""
        options = self.options
        divisor = accumulation.divisor(options, accumulation.completed(options, outside))
        divides = tf.is_tensor(divisor) or divisor != 1 or options.gradient_dtype != "float32"
        return self.update.function_for(weights, target, scales=bool(self.changes_loss or divides or options.clip_norm))

    def apply(self, gradients: Gradients, supplied: Supplied, setting: Setting) -> tf.Operation:
        """Make one update from one replica's accumulated gradients."""
        options, (around, engine, global_steps) = self.options, setting
        target, how = around.target, accumulation.completed(options, around.accumulation)

        # Average over replicas, in one exchange. A rate from the last stage may come from each replica's data.
        gradients, shrunk_by = accumulation.for_exchange(gradients, options, how)
        learning_rate = self._scheduled_rate(supplied)
        values = [*gradients.values, *([gradients.total] if options.weighted else [])]
        if "learning_rate" in supplied or "global_step" in supplied:
            *values, learning_rate = engine.mean([*values, learning_rate])
        else:
            values = engine.mean(values)

        # Unscale: so far only a factor, which waits for the clipping factor to save a pass over the gradients.
        scale = 1.0 if around.wrapper_scales else self.counters.loss_scale()
        if options.weighted:
            *values, total = values
            informative = tf.not_equal(total, 0.0)
            divisor = tf.where(informative, total, 1.0)  # An IPU may be set to stop at a division by 0.
        else:
            divisor, informative = accumulation.divisor(options, how), None
        factor = shrunk_by / (scale * divisor)

        # Check. The norm is finite only if every element is, on every replica.
        measured = options.skips or options.clip_norm
        norm = factor * clipping.norm(*values, branch=not target.is_ipu) if measured else None
        finite = tf.math.is_finite(norm) if options.skips else None
        learning_rate = self._final_rate(learning_rate, setting)
        usable_rate = (
            tf.math.is_finite(learning_rate) if options.skips and (supplied or options.rate_is_foreign) else None
        )
        conditions = [c for c in (finite, informative, usable_rate) if c is not None]
        applied = tf.reduce_all(conditions) if conditions else None

        # Clip, and update.
        if options.clip_norm:
            factor = factor * clipping.shrinkage(norm, options.clip_norm)
        function = self.function_for(gradients.weights, target, around.accumulation)
        update = self._sparing_the_idle(
            lambda: function(learning_rate, tf.convert_to_tensor(factor), *values), gradients._replace(values=values)
        )
        done = update() if applied is None else target.only_if(applied, update, function.captured_inputs)

        # Count.
        rescales = options.dynamic_scale and not around.wrapper_scales
        sizes = self._steering(values, accumulation.multiple(how) / shrunk_by, target) if rescales else []
        with tf.control_dependencies([done, *sizes]):
            counted = self.counters.count(applied, learning_rate, norm, global_steps, target)
            counted += self.counters.rescale(scale, finite, informative, *sizes) if rescales else []
        return tf.group(counted)

    def _steering(self, values: Sequence[tf.Tensor], multiple: Any, target: Target) -> list[tf.Tensor]:
        """Return what a scale goes by besides overflow. `values` are `multiple` times the scaled mean gradient."""
        auto = self.options.auto_scale
        if not auto:
            target.require_visible_overflow()
            return []
        return [clipping.share_above(values, auto.edge * multiple), self.counters.metrics["applied_steps"].read_value()]

    def _sparing_the_idle(self, update: Callable[[], tf.Tensor], gradients: Gradients) -> Callable[[], tf.Tensor]:
        """A weight that had no gradient in a whole window keeps its value and its state."""
        if not gradients.idle:
            return update
        value_of, guarded = dict(zip(map(id, gradients.weights), gradients.values)), []
        for weight in gradients.idle:
            had_one = tf.reduce_any(tf.not_equal(value_of[id(weight)], 0))
            guarded += [(had_one, variable.handle) for variable in (weight, *self._store.slots_of(weight).values())]
        return lambda: skipping.by_selection(update, guarded)

    def _scheduled_rate(self, supplied: Supplied) -> tf.Tensor:
        options = self.options
        if "learning_rate" in supplied:
            value = tf.cast(supplied["learning_rate"], tf.float32)
        else:
            step = supplied.get("global_step", self.counters.metrics["applied_steps"])
            step = tf.convert_to_tensor(step)
            value = rate.on_device(options, step + options.first_step if options.first_step else step)
        return tf.convert_to_tensor(value) if value.shape == () else tf.reshape(value, [])

    def _final_rate(self, value: tf.Tensor, setting: Setting) -> tf.Tensor:
        options, (around, engine, _) = self.options, setting
        if options.replicas or options.scale_learning_rate != "none":
            count = replicas.checked_count(engine, options.replicas)
            value = value * count ** {"none": 0.0, "linear": 1.0, "sqrt": 0.5}[options.scale_learning_rate]
        if around.accumulation and around.accumulation.shards_state and value.op.type != "Const":
            # To shard a weight's state, the compiler gathers the arithmetic around it into a cluster. With LAMB's
            # norms that would swallow the schedule, and a cluster cannot hand a scalar on. A mean stops it there.
            value = around.target.replica_mean(value)
        return value
