"""The order of a step."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import tensorflow as tf

from ipu_optim import replicas
from ipu_optim.spec.specification import Spec
from ipu_optim.step import accumulation, clipping
from ipu_optim.step.counters import Counters
from ipu_optim.step.gradients import Gradients
from ipu_optim.step.grouping import Grouping, Part
from ipu_optim.step.measuring import Measures
from ipu_optim.step.readings import Reading, Readings, Supplied
from ipu_optim.step.store import Store
from ipu_optim.step.surroundings import Surroundings
from ipu_optim.step.used_scales import UsedScales
from ipu_optim.step.windows import CARRIER, Windows
from ipu_optim.targets import Accumulation, Target, skipping


class Setting(NamedTuple):
    """Where one update takes place."""

    around: Surroundings
    engine: replicas.Replicas
    global_steps: Sequence[tf.Variable]


class Step:
    """The step and its variables, in one graph or in the eager context."""

    def __init__(self, spec: Spec, store: Store) -> None:
        options = self.options = spec.options
        self._spec, self._store = spec, store
        self.counters = Counters(options, store)
        self.grouping = Grouping(spec, store)
        # To average by token count, the update needs the total over all micro-batches. A pipeline sums only
        # gradients, so each count is passed as the gradient of this dummy variable.
        self.carrier = store.scalar(CARRIER) if options.weighted else None
        self.windows = Windows(options, store, self.counters, self.carrier)
        self.changes_loss = options.weighted or options.scales_loss
        self.has_seen_loss = False
        self.used_scales = UsedScales()

    def scale_loss(self, loss: tf.Tensor, weight: Any = None, *, wrapper_scales: bool = False) -> tf.Tensor:
        """Return what to differentiate for one micro-batch."""
        self.has_seen_loss = True
        loss = tf.convert_to_tensor(loss)
        if self.options.reduction == "mean" and loss.shape.num_elements() != 1:  # A gradient would be of its sum.
            loss = tf.reduce_mean(tf.cast(loss, tf.float32))
        if weight is not None:
            loss = tf.cast(loss, tf.float32) * tf.stop_gradient(tf.cast(weight, tf.float32))
        if self.options.scales_loss and not wrapper_scales:
            scale = self.counters.loss_scale()
            if tf.is_tensor(scale):
                self.used_scales.note(scale)
            loss = tf.cast(loss, tf.float32) * scale
        return loss

    def parts_for(
        self, weights: Sequence[tf.Variable], target: Target, outside: Accumulation | None = None
    ) -> list[Part]:
        """Return the updates of these weights, and create their state if need be. Do that outside any branch."""
        options = self.options
        divisor = accumulation.divisor(options, accumulation.completed(options, outside))
        divides = tf.is_tensor(divisor) or divisor != 1 or options.gradient_dtype != "float32"
        return self.grouping.parts_for(weights, target, scales=bool(self.changes_loss or divides or options.clip_norm))

    def apply(self, gradients: Gradients, supplied: Supplied, setting: Setting) -> tf.Operation:
        """Make one update from one replica's accumulated gradients."""
        options, (around, engine, global_steps) = self.options, setting
        target, how = around.target, accumulation.completed(options, around.accumulation)
        parts = self.parts_for(gradients.weights, target, around.accumulation)

        # Average over replicas, in one exchange. A rate or a step from the last stage may come from each one's data.
        gradients, shrunk_by = accumulation.for_exchange(gradients, options, how)
        read = Readings(self._spec, [part.group for part in parts], supplied, self.counters.metrics["applied_steps"])
        values = [*gradients.values, *([gradients.total] if options.weighted else [])]
        means = engine.mean([*values, *(read.values.values() if read.come_from_data else ())])
        read.values.update(zip(list(read.values), means[len(values) :]))
        values = means[: len(values)]
        readings = read.by_group(self._rate_factor(engine), lambda value: _detached(value, around))

        # Unscale: so far only a factor, which waits for the clipping factor to save a pass over the gradients.
        scale = 1.0 if around.wrapper_scales else self.counters.loss_scale()
        used_scale = scale if gradients.scale is None else gradients.scale
        if options.weighted:
            *values, total = values
            informative = tf.not_equal(total, 0.0)
            divisor = tf.where(informative, total, 1.0)  # An IPU may be set to stop at a division by 0.
        else:
            divisor, informative = accumulation.divisor(options, how), None
        factor = shrunk_by / (used_scale * divisor)

        # Check. The norm is finite only if every element is, on every replica.
        measures = Measures(parts, readings, values, factor, target)
        norm = measures.norm() if options.measures_norm else None
        finite = tf.math.is_finite(norm) if options.skips else None
        modest = norm <= read.limit(options.skip_norm) if options.skip_norm else None
        applied = _all_of(finite, informative, modest, *(read.usable(readings) if options.skips else ()))

        # Clip, and update.
        if options.clip_norm:
            factor = factor * clipping.shrinkage(norm, read.limit(options.clip_norm))
        gradients, factor = gradients._replace(values=values), tf.convert_to_tensor(factor)
        done = [self._update(part, readings[part.group], gradients, factor, applied, target) for part in parts]

        # Count. A spike says nothing about the scale, but an overflow does.
        reports = {**measures.reports(), **({} if norm is None else {"gradient_norm": norm})}
        if not options.dynamic_scale:  # A checkpoint may have brought another run's scale.
            reports["loss_scale"] = scale
        rescales = options.dynamic_scale and not around.wrapper_scales
        sizes = self._steering(measures, how, shrunk_by, setting) if rescales else []
        if rescales and modest is not None:
            informative = _all_of(informative, modest | ~tf.math.is_finite(norm))
        with tf.control_dependencies([*done, *sizes, *filter(tf.is_tensor, reports.values())]):
            counted = self.counters.count(applied, reports, [*global_steps, *self.grouping.steps], target)
            counted += self.counters.rescale(scale, finite, informative, *sizes) if rescales else []
        return tf.group(counted)

    def _update(
        self, part: Part, reading: Reading, gradients: Gradients, factor: tf.Tensor, applied: Any, target: Target
    ) -> Any:
        """Update one group's weights, unless the update is skipped or they are still frozen."""
        update = self._sparing_the_idle(
            lambda: part.function(reading.rate, factor, *reading.changing.values(), *part.pick(gradients.values)),
            gradients._replace(weights=part.pick(gradients.weights), values=part.pick(gradients.values)),
        )
        condition = applied if reading.started is None else _all_of(applied, reading.started)
        return update() if condition is None else target.only_if(condition, update, part.function.captured_inputs)

    def _steering(self, measures: Measures, how: Accumulation, shrunk_by: Any, setting: Setting) -> list[tf.Tensor]:
        """Return what a scale goes by besides overflow."""
        auto = self.options.auto_scale
        if not auto:
            setting.around.target.require_visible_overflow()
            return []
        # The edge is held against the sum over micro-batches and replicas. In their mean, one that saturates is lost.
        share_of_sum = accumulation.multiple(how) / (
            shrunk_by * tf.cast(how.count, tf.float32) * setting.engine.count()
        )
        return [measures.share_above(auto.edge * share_of_sum), self.counters.metrics["applied_steps"].read_value()]

    def _sparing_the_idle(self, update: Callable[[], tf.Tensor], gradients: Gradients) -> Callable[[], tf.Tensor]:
        """A weight that had no gradient in a whole window keeps its value and its state."""
        value_of, guarded = dict(zip(map(id, gradients.weights), gradients.values)), []
        for weight in (weight for weight in gradients.idle if id(weight) in value_of):
            had_one = tf.reduce_any(tf.not_equal(value_of[id(weight)], 0))
            guarded += [(had_one, variable.handle) for variable in (weight, *self._store.slots_of(weight).values())]
        return (lambda: skipping.by_selection(update, guarded)) if guarded else update

    def _rate_factor(self, engine: replicas.Replicas) -> Any:
        options = self.options
        if not options.replicas and options.scale_learning_rate == "none":
            return None if options.learning_rate_factor == 1 else options.learning_rate_factor
        count = replicas.checked_count(engine, options.replicas)
        power = {"none": 0.0, "linear": 1.0, "sqrt": 0.5}[options.scale_learning_rate]
        return count**power * options.learning_rate_factor


def _all_of(*conditions: tf.Tensor | None) -> tf.Tensor | None:
    given = [condition for condition in conditions if condition is not None]
    return tf.reduce_all(given) if given else None


def _detached(value: tf.Tensor, around: Surroundings) -> tf.Tensor:
    if around.accumulation and around.accumulation.shards_state and value.op.type != "Const":
        # To shard a weight's state, the compiler gathers the arithmetic around it into a cluster. With LAMB's
        # norms that would swallow the schedule, and a cluster cannot hand a scalar on. A mean stops it there.
        return around.target.replica_mean(value)
    return value
