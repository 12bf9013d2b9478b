"""From the gradients that an optimizer is given to a step: the part that all front ends share."""

from __future__ import annotations

import warnings
from typing import Any, Iterable, Sequence

import tensorflow as tf

from ipu_optim.backend import enclosing_accumulation
from ipu_optim.errors import ConfigWarning
from ipu_optim.step import accumulation, variables
from ipu_optim.step.loss_scale import wrapped_by_another_scaler
from ipu_optim.step.step import Step, Supplied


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
    pairs = [(gradient, variables.unwrap(weight)) for gradient, weight in grads_and_vars]
    weights, gradients = _sums_by_weight(step, pairs)
    steps = list({id(s): s for s in (options.global_step, global_step) if s is not None}.values())
    scaled = scales_loss(step)
    sources = [*weights, step.weight_total] if options.weighted else weights

    def apply(sums: Sequence[tf.Tensor]) -> tf.Operation:
        return step.apply(sums, weights, supplied, steps, scaled)

    step.update.function_for(weights)  # Outside any branch, since it creates the state.
    outside = enclosing_accumulation()
    count = options.gradient_accumulation_count or 1
    if outside is None and not in_pipeline and count > 1:
        return accumulation.accumulate(step.store, count, gradients, sources, apply)
    with tf.control_dependencies(accumulation.check_agreement(options, outside) if outside else []):
        return apply(gradients)


def _sums_by_weight(step: Step, pairs: Sequence[tuple[Any, Any]]) -> tuple[list[tf.Variable], list[tf.Tensor]]:
    """Return the weights that train, and their dense float32 gradients followed by any total weight."""
    totals = [gradient for gradient, weight in pairs if weight is step.weight_total]
    if step.options.weighted and not totals:
        raise ValueError("With a 'weight' output, pass apply_gradients every pair from compute_gradients.")
    given = [weight for _, weight in pairs if weight is not step.weight_total]
    chosen = {id(weight) for weight in variables.select(step.options.var_list, lambda: given)}
    sums: dict[int, tuple[tf.Variable, tf.Tensor]] = {}
    for gradient, weight in pairs:
        if gradient is not None and id(weight) in chosen:
            variables.check_supported(weight)
            dense = _dense(gradient, weight)
            sums[id(weight)] = (weight, sums[id(weight)][1] + dense if id(weight) in sums else dense)
    if not sums:
        names = ", ".join(variables.name_of(weight) for weight in given[:20]) or "none"
        raise ValueError(
            f"No trainable variable has a gradient (variables: {names}). Check var_list, and that the loss "
            "is at the position that outputs gives it and depends on the variables."
        )
    gradients = [gradient for _, gradient in sums.values()] + [tf.cast(t, tf.float32) for t in totals]
    return [weight for weight, _ in sums.values()], gradients


def _dense(gradient: Any, weight: tf.Variable) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):  # Widened first, since repeated indices add up.
        values = tf.cast(gradient.values, tf.float32)
        return tf.math.unsorted_segment_sum(values, gradient.indices, weight.shape[0])
    return tf.cast(gradient, tf.float32)
