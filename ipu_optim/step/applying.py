"""From one call of `apply_gradients` to a step: the part that all adapters share."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import tensorflow as tf

from ipu_optim import _compat, replicas, schema
from ipu_optim.replicas import parameter_servers, strategy
from ipu_optim.step import accumulation, gradients
from ipu_optim.step.readings import Supplied
from ipu_optim.step.state import OptimizerState
from ipu_optim.step.step import Setting, Step
from ipu_optim.step.surroundings import Surroundings


def apply_gradients(
    state: OptimizerState,
    grads_and_vars: Iterable[tuple[Any, Any]],
    supplied: Supplied,
    global_step: tf.Variable | None,
    around: Surroundings,
) -> tf.Operation:
    step, options, outside = state.step(), state.spec.options, around.accumulation
    pairs = list(grads_and_vars)
    given = gradients.collected(pairs, options, step.carrier)
    if outside:
        dtypes = {gradient.dtype for gradient, _ in pairs if gradient is not None}
        accumulation.check_accumulators(options, outside, dtypes)
    else:
        given = given._replace(scale=step.used_scales.take(given.weights))
    count = 1 if outside else options.gradient_accumulation_count or 1
    synchronous = around.synchronous_replicas
    engine = replicas.current(around.target, synchronous, given.weights, step.counters.metrics["applied_steps"])
    if isinstance(engine, parameter_servers.ServerReplicas):
        _check_parameter_servers(step, supplied, count, bool(synchronous))
    steps = {id(s): s for s in _steps(step, global_step)}
    # Synchronous workers wait for their step to advance, so it also counts updates that are skipped.
    clock = steps.pop(id(global_step)) if synchronous else None
    setting = Setting(around, engine, list(steps.values()))

    state.begin_training(given.weights, given.idle)
    call = step.windows.plan(given) if count > 1 else None
    weights = call.weights if call else given.weights

    def update(tensors: Any) -> tf.Operation:
        values, total, outputs = tensors
        ours = given._replace(values=values, total=total[0] if total else None)
        step.parts_for(weights, around.target, outside)
        step.grouping.check_state_dtypes()
        if call:
            ours = ours._replace(examples=outputs.pop("examples", None))
            return step.windows.add(call, ours, around, lambda sums: step.apply(sums, outputs, setting))
        with tf.control_dependencies(accumulation.check_count(options, outside) if outside else []):
            return step.apply(ours._replace(idle=()), outputs, setting)

    tensors = given.values, [given.total] if options.weighted else [], dict(supplied)
    if isinstance(engine, strategy.StrategyReplicas):
        if outside:
            raise ValueError(
                "A pipeline's loop cannot run inside a mirrored strategy. Leave the strategy out: spare IPUs "
                "become replicas, and ipu_optim.connect() joins processes."
            )
        return strategy.update_once(update, tensors, [*weights, *steps.values()])
    done = update(tensors)
    if clock is None:
        return done
    with tf.control_dependencies([done]):
        return clock.assign_add(1, read_value=False)


def apply_pending(
    state: OptimizerState, weights: Sequence[tf.Variable], supplied: Supplied, steps: tf.Variable, around: Surroundings
) -> tf.Operation:
    """Make an update from what the windows of these weights hold, which is less than a full count but not nothing."""
    step = state.step()
    engine = replicas.current(around.target, None, weights, step.counters.metrics["applied_steps"])
    call, setting = (
        step.windows.plan(gradients.Gradients([], [], None, weights)),
        Setting(around, engine, _steps(step, steps)),
    )

    def update(outputs: Supplied) -> tf.Operation:
        step.parts_for(call.weights, around.target)
        return step.windows.close(call, lambda sums: step.apply(sums, outputs, setting))

    if isinstance(engine, strategy.StrategyReplicas):
        return strategy.update_once(update, dict(supplied), [*call.weights, *setting.global_steps])
    return update(supplied)


def _steps(step: Step, global_step: tf.Variable | None) -> list[tf.Variable]:
    """Return the user's counters of updates, each once."""
    return list(
        {id(s): s for s in map(_compat.unwrap, (step.options.global_step, global_step)) if s is not None}.values()
    )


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
