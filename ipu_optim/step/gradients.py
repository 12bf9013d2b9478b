"""From the gradients that an optimizer is given to a step: the part that all front ends share."""

from __future__ import annotations

import warnings
from typing import Any, Iterable, Sequence

import tensorflow as tf

from ipu_optim import _compat, replicas, schema
from ipu_optim.errors import ConfigWarning
from ipu_optim.replicas import parameter_servers, strategy
from ipu_optim.spec.loss_scale import wrapped_by_another_scaler
from ipu_optim.step import accumulation, variables
from ipu_optim.step.step import Step, Supplied
from ipu_optim.target import enclosing_accumulation


def scales_loss(step: Step) -> bool:
    """Whether the step scales the loss. It stands down for a wrapper that does, so as not to scale twice."""
    if not wrapped_by_another_scaler():
        return True
    if step.options.dynamic_scale or step.options.loss_scale != 1:
        message = (
            "loss_scale is not used: the mixed-precision wrapper around this optimizer scales the loss itself. "
            "Set the scale on that wrapper, or turn its scaling off."
        )
        warnings.warn(message, ConfigWarning, stacklevel=2)
    return False


def apply_gradients(
    step: Step,
    grads_and_vars: Iterable[tuple[Any, Any]],
    supplied: Supplied,
    global_step: tf.Variable | None = None,
    in_pipeline: bool = False,
) -> tf.Operation:
    options = step.options
    pairs = [(gradient, _compat.unwrap(weight)) for gradient, weight in grads_and_vars]
    weights, gradients = _sums_by_weight(step, pairs)
    steps = {id(s): s for s in map(_compat.unwrap, (options.global_step, global_step)) if s is not None}
    scaled, outside = scales_loss(step), enclosing_accumulation()
    count = 1 if outside or in_pipeline else options.gradient_accumulation_count or 1
    engine = replicas.current(weights, step.counters.metrics["applied_steps"])
    synchronous = parameter_servers.synchronous_replicas()
    if isinstance(engine, parameter_servers.ServerReplicas):
        _check_parameter_servers(step, supplied, count, bool(synchronous))
    # Synchronous workers wait for their step to advance, so it also counts updates that are skipped.
    clock = steps.pop(id(global_step)) if synchronous else None

    def update(tensors: tuple[Sequence[tf.Tensor], Supplied]) -> tf.Operation:
        def apply(sums: Sequence[tf.Tensor]) -> tf.Operation:
            return step.apply(sums, weights, tensors[1], list(steps.values()), engine, scaled)

        step.update.function_for(weights)  # Outside any branch, since it creates the state.
        if count > 1:
            sources = [*weights, step.weight_total] if options.weighted else weights
            return accumulation.accumulate(step.store, count, tensors[0], sources, apply)
        with tf.control_dependencies(accumulation.check_agreement(options, outside) if outside else []):
            return apply(tensors[0])

    if isinstance(engine, strategy.StrategyReplicas):
        if outside or in_pipeline:
            raise ValueError(
                "A pipeline's loop cannot run inside a mirrored strategy. Leave the strategy out: spare IPUs "
                "become replicas, and ipu_optim.connect() joins processes."
            )
        return strategy.update_once(update, (gradients, dict(supplied)), [*weights, *steps.values()])
    done = update((gradients, supplied))
    if clock is None:
        return done
    with tf.control_dependencies([done]):
        return clock.assign_add(1, read_value=False)


def _check_parameter_servers(step: Step, supplied: Supplied, count: int, synchronous: bool) -> None:
    if count > 1:
        problem = "workers would share the sums on the parameter servers. Use a larger batch, or more workers."
        schema.refuse("gradient_accumulation_count", count, problem)
    if step.options.dynamic_scale and not synchronous:
        problem = (
            "an asynchronous worker's gradients may have been scaled before another changed the scale. "
            "Use a fixed scale with skip_nonfinite, or SyncReplicasOptimizer."
        )
        schema.refuse("loss_scale", "dynamic", problem)
    if synchronous and set(supplied) - {"weight"}:
        problem = "the update runs in the chief's background thread, away from any batch. Use a schedule."
        schema.refuse("outputs", step.options.outputs, problem)


def _sums_by_weight(step: Step, pairs: Sequence[tuple[Any, Any]]) -> tuple[list[tf.Variable], list[tf.Tensor]]:
    """Return the weights that train, and their dense float32 gradients followed by any total weight."""
    totals = [gradient for gradient, weight in pairs if weight is step.weight_total]
    if step.options.weighted and not totals:
        raise ValueError("With a 'weight' output, pass apply_gradients every pair from compute_gradients.")
    given = [weight for _, weight in pairs if weight is not step.weight_total]
    chosen = {id(_compat.unwrap(weight)) for weight in variables.select(step.options.var_list, lambda: given)}
    sums: dict[int, tuple[tf.Variable, tf.Tensor]] = {}
    for gradient, weight in pairs:
        if gradient is not None and id(weight) in chosen:
            variables.check_supported(weight)
            dense = densified(gradient, weight)
            sums[id(weight)] = (weight, sums[id(weight)][1] + dense if id(weight) in sums else dense)
    if not sums:
        names = ", ".join(variables.name_of(weight) for weight in given[:20]) or "none"
        raise ValueError(
            f"No trainable variable has a gradient (variables: {names}). Check var_list, and that the loss "
            "is at the position that outputs gives it and depends on the variables."
        )
    gradients = [gradient for _, gradient in sums.values()] + [tf.cast(t, tf.float32) for t in totals]
    return [weight for weight, _ in sums.values()], gradients


def densified(gradient: Any, weight: tf.Variable) -> tf.Tensor:
    """Return a gradient as a dense float32 tensor."""
    if isinstance(gradient, tf.IndexedSlices):  # Widened first, since repeated indices add up.
        values = tf.cast(gradient.values, tf.float32)
        return tf.math.unsorted_segment_sum(values, gradient.indices, weight.shape[0])
    return tf.cast(gradient, tf.float32)
