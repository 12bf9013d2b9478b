"""From the pairs that an optimizer is given to the gradients that a step takes."""

from __future__ import annotations

import collections
from typing import Any, Iterable, NamedTuple, Sequence

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.spec.options import Options
from ipu_optim.step import variables


class Gradients(NamedTuple):
    """One replica's dense, scaled gradients: those of a micro-batch, or of a window of them."""

    weights: Sequence[tf.Variable]
    values: Sequence[tf.Tensor]
    """Each in float32 or in `gradient_dtype`."""
    token_count: tf.Tensor | None
    """With a `weight` output, the total of those weights."""
    idle: Sequence[tf.Variable] = ()
    """Of a micro-batch, the weights that came with None. Of a window, those of `weights` that may have had none."""
    scale: tf.Tensor | None = None
    """The loss scale at which they were taken, unless that is sure to be the current one."""
    examples: tf.Tensor | None = None
    """How many a micro-batch has, where that is known and may vary."""


def collected(
    grads_and_vars: Iterable[tuple[Any, Any]], options: Options, token_count_variable: tf.Variable | None
) -> Gradients:
    """Keep the weights that train, each once. The gradient of `token_count_variable` is the `weight` output."""
    pairs = [(gradient, _compat.unwrap(weight)) for gradient, weight in grads_and_vars]
    total = next((tf.cast(gradient, tf.float32) for gradient, weight in pairs if weight is token_count_variable), None)
    if options.weighted and total is None:
        raise ValueError("With a 'weight' output, pass apply_gradients every pair from compute_gradients.")
    given = [weight for _, weight in pairs if weight is not token_count_variable]
    chosen = variables.chosen_among(given, options.var_list)
    sums: dict[int, tf.Tensor] = {}
    uses = collections.Counter(map(id, given))
    for gradient, weight in pairs:
        if gradient is not None and id(weight) in chosen:
            variables.check_supported(weight)
            is_narrow = options.gradient_dtype == "float16" and tf.float16 == getattr(gradient, "dtype", None)
            stays = is_narrow and not isinstance(gradient, tf.IndexedSlices) and uses[id(weight)] == 1
            dense = tf.convert_to_tensor(gradient) if stays else densified(gradient, weight)
            sums[id(weight)] = sums[id(weight)] + dense if id(weight) in sums else dense
    if not sums:
        names = ", ".join(variables.name_of(weight) for weight in given[:20]) or "none"
        raise ValueError(
            f"No trainable variable has a gradient (variables: {names}). Check var_list, and that the loss "
            "is at the position that outputs gives it and depends on the variables."
        )
    idle = [weight for key, weight in chosen.items() if key not in sums and variables.is_supported(weight)]
    return Gradients([chosen[key] for key in sums], list(sums.values()), total, idle)


def without_unused(pairs: Sequence[tuple[Any, Any]], options: Options) -> list[tuple[Any, Any]]:
    """Put None for the gradients that `var_list` leaves out. An IPU refuses an accumulator that nothing reads."""
    chosen = variables.chosen_among([_compat.unwrap(weight) for _, weight in pairs], options.var_list)
    return [(gradient if id(_compat.unwrap(weight)) in chosen else None, weight) for gradient, weight in pairs]


def densified(gradient: Any, weight: tf.Variable) -> tf.Tensor:
    """Return a gradient as a dense float32 tensor."""
    if isinstance(gradient, tf.IndexedSlices):  # Widened first, since repeated indices add up.
        values = tf.cast(gradient.values, tf.float32)
        return tf.math.unsorted_segment_sum(values, gradient.indices, weight.shape[0])
    return tf.cast(gradient, tf.float32)
