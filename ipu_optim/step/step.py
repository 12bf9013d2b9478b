"""The order of a step."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence

import tensorflow as tf

from ipu_optim import replicas
from ipu_optim.spec.groups import Group
from ipu_optim.spec.specification import Spec
from ipu_optim.state.names import TOKEN_COUNT
from ipu_optim.state.store import Store
from ipu_optim.step import accumulation, clipping
from ipu_optim.step.context import UpdateContext
from ipu_optim.step.counters import Counters
from ipu_optim.step.gradients import Gradients
from ipu_optim.step.grouping import Grouping, Part
from ipu_optim.step.hyperparameters import GroupValues, Hyperparameters, Supplied
from ipu_optim.step.measuring import Measures
from ipu_optim.step.used_scales import UsedScales
from ipu_optim.step.windows.windows import Windows
from ipu_optim.targets import Accumulation, Target, skipping


class Placement(NamedTuple):
    """Where one update takes place."""

    context: UpdateContext
    engine: replicas.Replicas
    global_steps: Sequence[tf.Variable]
    """The user's counters of updates."""


class _Averaged(NamedTuple):
    """What is the same on all replicas."""

    gradients: Gradients
    shrunk_by: tf.Tensor | float
    """What they were divided by, to fit `gradient_dtype` in the exchange."""
    hyperparameters: Hyperparameters
    by_group: Mapping[Group | None, GroupValues]


class _Unscaling(NamedTuple):
    factor: tf.Tensor | float
    """What makes the gradients true."""
    loss_scale: tf.Tensor | float
    has_tokens: tf.Tensor | None
    """Whether the total of a `weight` output is other than 0."""


class _Verdict(NamedTuple):
    """None stands for what the options do not ask for."""

    norm: tf.Tensor | None
    is_finite: tf.Tensor | None
    is_no_spike: tf.Tensor | None
    applies: tf.Tensor | None


class Step:
    """The step and its variables, in one graph or in the eager context."""

    def __init__(self, spec: Spec, store: Store) -> None:
        options = self.options = spec.options
        self._spec, self._store = spec, store
        self.counters = Counters(options, store)
        self.grouping = Grouping(spec, store)
        # To average by token count, the update needs the total over all micro-batches. A pipeline sums only
        # gradients, so each count is passed as the gradient of this dummy variable.
        self.token_count_variable = store.scalar(TOKEN_COUNT) if options.weighted else None
        self.windows = Windows(options, store, self.counters, self.token_count_variable)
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
        self,
        weights: Sequence[tf.Variable],
        target: Target,
        outside: Accumulation | None = None,
        idle: Sequence[tf.Variable] = (),
    ) -> list[Part]:
        """Return the updates of these weights, and create their state if need be. Do that outside any branch."""
        options = self.options
        divisor = accumulation.divisor(options, accumulation.completed(options, outside))
        divides = tf.is_tensor(divisor) or divisor != 1 or options.gradient_dtype != "float32"
        scales = bool(self.changes_loss or divides or options.clip_norm)
        return self.grouping.parts_for(weights, idle, target, scales=scales)

    def apply(self, gradients: Gradients, supplied: Supplied, place: Placement) -> tf.Operation:
        """Make one update from one replica's accumulated gradients."""
        target = place.context.target
        how = accumulation.completed(self.options, place.context.accumulation)
        parts = self.parts_for(gradients.weights, target, place.context.accumulation)

        averaged = self._average(gradients, supplied, parts, how, place)
        # So far only a factor, which waits for the clipping factor to save a pass over the gradients.
        unscaling = self._unscale(averaged, how, place.context)
        measures = Measures(parts, averaged.by_group, averaged.gradients.values, unscaling.factor, target)
        verdict = self._check(averaged, unscaling, measures)
        factor = self._clip(unscaling.factor, verdict.norm, averaged.hyperparameters)
        updates = [self._update(part, averaged, factor, verdict.applies, target) for part in parts]
        edge = self._auto_scale_edge(averaged, how, place)
        return self._count(updates, unscaling, verdict, measures, edge, place)

    def _average(
        self, gradients: Gradients, supplied: Supplied, parts: Sequence[Part], how: Accumulation, place: Placement
    ) -> _Averaged:
        """Average over replicas, in one exchange. The last stage's rate or step may come from each one's data."""
        gradients, shrunk_by = accumulation.for_exchange(gradients, self.options, how)
        groups, count = [part.group for part in parts], self.counters.metrics["applied_steps"]
        read = Hyperparameters(self._spec, groups, supplied, count)
        tokens = [gradients.token_count] if self.options.weighted else []
        means = iter(
            place.engine.mean([*gradients.values, *tokens, *(read.values.values() if read.come_from_data else ())])
        )
        values = [next(means) for _ in gradients.values]
        gradients = gradients._replace(values=values, token_count=next(means) if tokens else None)
        read.values.update(zip(list(read.values), means))
        by_group = read.by_group(self._rate_factor(place.engine), lambda value: _detached(value, place.context))
        return _Averaged(gradients, shrunk_by, read, by_group)

    def _unscale(self, averaged: _Averaged, how: Accumulation, context: UpdateContext) -> _Unscaling:
        gradients, scale = averaged.gradients, 1.0 if context.wrapper_scales else self.counters.loss_scale()
        if self.options.weighted:
            has_tokens = tf.not_equal(gradients.token_count, 0.0)
            divisor = tf.where(has_tokens, gradients.token_count, 1.0)  # An IPU may be set to stop at a division by 0.
        else:
            divisor, has_tokens = accumulation.divisor(self.options, how), None
        used_scale = scale if gradients.scale is None else gradients.scale
        return _Unscaling(averaged.shrunk_by / (used_scale * divisor), scale, has_tokens)

    def _check(self, averaged: _Averaged, unscaling: _Unscaling, measures: Measures) -> _Verdict:
        """The norm is finite only if every element is, on every replica."""
        options, read = self.options, averaged.hyperparameters
        norm = measures.norm() if options.measures_norm else None
        is_finite = tf.math.is_finite(norm) if options.skips else None
        is_no_spike = norm <= read.limit(options.skip_norm) if options.skip_norm else None
        usable = read.usable(averaged.by_group) if options.skips else ()
        return _Verdict(norm, is_finite, is_no_spike, _all_of(is_finite, unscaling.has_tokens, is_no_spike, *usable))

    def _clip(self, factor: tf.Tensor | float, norm: tf.Tensor | None, read: Hyperparameters) -> tf.Tensor:
        if self.options.clip_norm:
            factor = factor * clipping.shrinkage(norm, read.limit(self.options.clip_norm))
        return tf.convert_to_tensor(factor)

    def _update(
        self, part: Part, averaged: _Averaged, factor: tf.Tensor, applies: tf.Tensor | None, target: Target
    ) -> tf.Tensor:
        """Update one group's weights, unless the update is skipped or they are still frozen."""
        values, gradients = averaged.by_group[part.group], averaged.gradients
        gradients = gradients._replace(weights=part.pick(gradients.weights), values=part.pick(gradients.values))
        update = self._sparing_the_idle(
            lambda: part.function(values.rate, factor, *values.scheduled.values(), *gradients.values), gradients
        )
        condition = applies if values.started is None else _all_of(applies, values.started)
        return update() if condition is None else target.only_if(condition, update, part.function.captured_inputs)

    def _sparing_the_idle(self, update: Callable[[], tf.Tensor], gradients: Gradients) -> Callable[[], tf.Tensor]:
        """A weight that had no gradient in a whole window keeps its value and its state."""
        value_of = dict(zip(map(id, gradients.weights), gradients.values))
        idle = [weight for weight in gradients.idle if id(weight) in value_of]
        if not idle:
            return update
        had_one = {id(weight): tf.reduce_any(tf.not_equal(value_of[id(weight)], 0)) for weight in idle}
        guarded = [(had_one[id(weight)], weight.handle) for weight in idle]
        for variable, served in self._store.unshared_state_of(idle):
            conditions = [had_one[id(weight)] for weight in served]
            guarded.append((conditions[0] if len(served) == 1 else tf.reduce_any(conditions), variable.handle))
        return lambda: skipping.by_selection(update, guarded)

    def _auto_scale_edge(self, averaged: _Averaged, how: Accumulation, place: Placement) -> tf.Tensor | None:
        """It concerns the sum over micro-batches and replicas, since their mean would hide one that saturates."""
        if not self.options.auto_scale or place.context.wrapper_scales:
            return None
        terms = averaged.shrunk_by * tf.cast(how.count, tf.float32) * place.engine.count()
        return self.options.auto_scale.edge * (accumulation.multiple(how) / terms)

    def _count(
        self,
        updates: Sequence[tf.Tensor],
        unscaling: _Unscaling,
        verdict: _Verdict,
        measures: Measures,
        edge: tf.Tensor | None,
        place: Placement,
    ) -> tf.Operation:
        """Advance the counters and the loss scale. A spike says nothing about the scale, but an overflow does."""
        counters, target, informative = self.counters, place.context.target, unscaling.has_tokens
        reports = {**measures.reports(), **({} if verdict.norm is None else {"gradient_norm": verdict.norm})}
        if not self.options.dynamic_scale:  # A checkpoint may have brought another run's scale.
            reports["loss_scale"] = unscaling.loss_scale
        rescales = self.options.dynamic_scale and not place.context.wrapper_scales
        if rescales and edge is None:
            target.require_visible_overflow()
        sizes = [] if edge is None else [measures.share_above(edge), counters.metrics["applied_steps"].read_value()]
        if rescales and verdict.is_no_spike is not None:
            informative = _all_of(informative, verdict.is_no_spike | ~tf.math.is_finite(verdict.norm))
        with tf.control_dependencies([*updates, *sizes, *filter(tf.is_tensor, reports.values())]):
            counted = counters.count(verdict.applies, reports, [*place.global_steps, *self.grouping.steps], target)
            counted += (
                counters.rescale(unscaling.loss_scale, verdict.is_finite, informative, *sizes) if rescales else []
            )
        return tf.group(counted)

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


def _detached(value: tf.Tensor, context: UpdateContext) -> tf.Tensor:
    if context.accumulation and context.accumulation.shards_state and value.op.type != "Const":
        # To shard a weight's state, the compiler gathers the arithmetic around it into a cluster. With LAMB's
        # norms that would swallow the schedule, and a cluster cannot hand a scalar on. A mean stops it there.
        return context.target.replica_mean(value)
    return value
