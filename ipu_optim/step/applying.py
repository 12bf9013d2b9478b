"""From one call of `apply_gradients` to a step: the part that all adapters share."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

import tensorflow as tf

from ipu_optim import _compat, replicas, schema
from ipu_optim.replicas import parameter_servers, strategy
from ipu_optim.step import accumulation, gradients, host_embeddings
from ipu_optim.step.context import UpdateContext
from ipu_optim.step.hyperparameters import Supplied
from ipu_optim.step.state import OptimizerState
from ipu_optim.step.step import Placement, Step


def apply_gradients(
    state: OptimizerState,
    grads_and_vars: Iterable[tuple[Any, Any]],
    supplied: Supplied,
    global_step: tf.Variable | None,
    context: UpdateContext,
) -> tf.Operation:
    step, options, outside = state.step(), state.spec.options, context.accumulation
    pairs = list(grads_and_vars)
    given = gradients.collected(pairs, options, step.token_count_variable)
    host_embeddings.check_factors(given.weights, options)
    if outside:
        dtypes = {gradient.dtype for gradient, _ in pairs if gradient is not None}
        accumulation.check_accumulators(options, outside, dtypes)
    else:
        given = given._replace(scale=step.used_scales.take(given.weights))
    count = 1 if outside else options.gradient_accumulation_count or 1
    place = _placement(step, context, given.weights, global_step)
    if isinstance(place.engine, parameter_servers.ServerReplicas):
        _check_parameter_servers(step, supplied, count, bool(context.synchronous_replicas))

    state.begin_training(given.weights, given.idle)
    call = step.windows.plan(given) if count > 1 else None
    weights = call.weights if call else given.weights
    keys, is_traced = set(map(id, given.weights)), not tf.executing_eagerly()
    waiting = [weight for weight in weights if id(weight) not in keys]

    def update(tensors: Any) -> tf.Operation:
        values, token_count, outputs = tensors
        ours = given._replace(values=values, token_count=token_count[0] if token_count else None)
        step.parts_for(weights, context.target, outside, waiting)
        step.grouping.check_sharding(outside.sharded_from if outside else None)
        state.store().note_update(given.weights, weights if is_traced else ())
        if call:
            ours = ours._replace(examples=outputs.pop("examples", None))
            return step.windows.add(call, ours, context, lambda sums: step.apply(sums, outputs, place))
        with tf.control_dependencies(accumulation.check_count(options, outside) if outside else []):
            return step.apply(ours._replace(idle=()), outputs, place)

    done = _once(
        update, (given.values, [given.token_count] if options.weighted else [], dict(supplied)), weights, place
    )
    if not context.synchronous_replicas:
        return done
    with tf.control_dependencies([done]):  # Synchronous workers wait for their step, so skipped updates count too.
        return _compat.unwrap(global_step).assign_add(1, read_value=False)


def apply_pending(
    state: OptimizerState,
    weights: Sequence[tf.Variable],
    supplied: Supplied,
    steps: tf.Variable,
    context: UpdateContext,
) -> tf.Operation:
    """Make an update from what the windows of these weights hold, which is less than a full count but not nothing."""
    step = state.step()
    call, place = (
        step.windows.plan(gradients.Gradients([], [], None, weights)),
        _placement(step, context, weights, steps),
    )

    def update(outputs: Supplied) -> tf.Operation:
        step.parts_for(call.weights, context.target)
        return step.windows.close(call, lambda sums: step.apply(sums, outputs, place))

    return _once(update, dict(supplied), call.weights, place)


def _once(
    update: Callable[[Any], tf.Operation], tensors: Any, weights: Sequence[tf.Variable], place: Placement
) -> tf.Operation:
    """Under a mirrored strategy, all replicas of this process make one update together."""
    if not isinstance(place.engine, strategy.StrategyReplicas):
        return update(tensors)
    if place.context.accumulation:
        raise ValueError(
            "A pipeline's loop cannot run inside a mirrored strategy. Leave the strategy out: spare IPUs "
            "become replicas, and ipu_optim.connect() joins processes."
        )
    return strategy.update_once(update, tensors, [*weights, *place.global_steps])


def _placement(
    step: Step, context: UpdateContext, weights: Sequence[tf.Variable], global_step: tf.Variable | None
) -> Placement:
    synchronous = context.synchronous_replicas
    engine = replicas.current(context.target, synchronous, weights, step.counters.metrics["applied_steps"])
    steps = {
        id(each): each for each in map(_compat.unwrap, (step.options.global_step, global_step)) if each is not None
    }
    if synchronous:
        del steps[id(_compat.unwrap(global_step))]
    return Placement(context, engine, list(steps.values()))


def _check_parameter_servers(step: Step, supplied: Supplied, count: int, synchronous: bool) -> None:
    if count > 1:
        problem = "workers would share the sums on the parameter servers. Use a larger batch, or more workers."
        schema.refuse("gradient_accumulation_count", count, problem)
    if not (isinstance(step.options.loss_scale or 1.0, float) or synchronous):
        problem = (
            "an asynchronous worker's gradients may have been scaled before another changed the scale. "
            "Use a fixed scale with skip_nonfinite, or SyncReplicasOptimizer."
        )
        schema.refuse("loss_scale", schema.plain(step.options.loss_scale) or "dynamic", problem)
    if synchronous and set(supplied) - {"weight"}:
        problem = "the update runs in the chief's background thread, away from any batch. Use a schedule."
        schema.refuse("outputs", step.options.outputs, problem)
