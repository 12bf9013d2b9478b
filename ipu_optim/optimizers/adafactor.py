"""Adafactor (Shazeer and Stern, 2018)."""

from __future__ import annotations

from typing import Any, Optional, Sequence

import tensorflow as tf
from typing_extensions import Literal

from ipu_optim.optimizers._shared import decay_of, is_set, tiny_roots
from ipu_optim.registry import register
from ipu_optim.schema import Count, NonNegative, Positive
from ipu_optim.spec.changing import ChangingFraction, ChangingNumber
from ipu_optim.spec.slots import Shape, Slot
from ipu_optim.step.clipping import norm, shrinkage
from ipu_optim.step.rule import Parameter, UpdateRule

# The limits of `passes/replicated_resource_update_elementwise_clustering.cc`.
_FACTORED = "it cannot shard the means of a weight's rows and columns. Pass factored=False."
_RELATIVE = "it cannot share the rate of relative_step among the weights. Give that as a learning_rate schedule."


@register("adafactor")
def adafactor(
    learning_rate: tf.Tensor,
    weight_decay: ChangingNumber,
    exclude_from_weight_decay: Sequence[str],
    decay_exponent: Positive = 0.8,
    epsilon: Positive = 1e-30,
    clipping_threshold: Optional[Positive] = 1.0,
    multiply_by_parameter_scale: bool = True,
    min_parameter_scale: NonNegative = 1e-3,
    relative_step: bool = False,
    momentum: ChangingFraction = 0.0,
    factored: bool = True,
    min_dim_size_to_factor: Count = 128,
    factored_axes: Literal["longest", "last"] = "longest",
    decay_first: bool = False,
) -> UpdateRule:
    """Adafactor: `u = g / sqrt(v)`, `w -= rate * (rms(w) * u / max(1, rms(u)) + weight_decay * w)`.

    `v` is the mean squared gradient. Of a large matrix's, only the means of the rows and of the columns are kept.
    The defaults are those of optax, whose decay is not multiplied by the rate.

    Args:
        decay_exponent: The t-th update keeps `1 - t^-decay_exponent` of `v`.
        epsilon: Added to each squared gradient.
        clipping_threshold: The largest root mean square of `u`, or None for no limit.
        multiply_by_parameter_scale: Scale the step by `rms(w)`, which makes the rate a share of the weight's size.
        min_parameter_scale: A floor under `rms(w)`, so that a weight which starts at zero can move.
        relative_step: Step at a rate of at most `1 / sqrt(t)`, as PyTorch and Keras do.
        momentum: The decay of a mean of the steps. Above 0, it takes a slot of the weight's size.
        factored: If false, keep all of `v` for every weight.
        min_dim_size_to_factor: A weight is factored along two axes, if both are at least this long.
        factored_axes: Which two: the longest, or the last as in Keras and PyTorch.
        decay_first: Take `rms(w)` after the weight's decay, as Keras does.
    """
    has_momentum = is_set(momentum)

    def axes_of(shape: Sequence[int]) -> Sequence[int]:
        """Return the two axes that are factored, in their order, or none."""
        axes = range(len(shape))
        chosen = sorted((sorted(axes, key=shape.__getitem__) if factored_axes == "longest" else axes)[-2:])
        is_large = len(chosen) == 2 and min(shape[axis] for axis in chosen) >= min_dim_size_to_factor
        return chosen if factored and is_large else ()

    def mean_over(which: int) -> Slot:
        def shape_for(shape: Shape) -> Sequence[int] | None:
            axes = axes_of(shape)
            return [size for axis, size in enumerate(shape) if axis != axes[which]] if axes else None

        return Slot(shape=shape_for)

    def update(w: Parameter, rows: Any, columns: Any, v: Any, *mean_step: tf.Tensor) -> tuple[Any, ...]:
        t, square = w.scalars["t"], tf.square(w.gradient)

        def averaged(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
            share = t**-decay_exponent
            return (1 - share) * old + share * (new + epsilon)

        if v is None:
            down, across = axes_of(w.value.shape.as_list())
            rows = averaged(rows, tf.reduce_mean(square, across))
            columns = averaged(columns, tf.reduce_mean(square, down))
            row_roots, column_roots = tf.expand_dims(tf.sqrt(rows), across), tf.expand_dims(tf.sqrt(columns), down)
            overall = tf.sqrt(tf.reduce_mean(tf.expand_dims(rows, across), down, keepdims=True))
            # Roots first: where a row has had no gradient, a product or a ratio of the squares would underflow.
            u = w.gradient / row_roots * (overall / column_roots)
        else:
            v = averaged(v, square)
            u = w.gradient / tf.sqrt(v)
        decay = decay_of(w, weight_decay, exclude_from_weight_decay)
        decayed = w.value - learning_rate * decay * w.value if is_set(decay) else w.value
        size = tf.minimum(learning_rate, t**-0.5) if relative_step else learning_rate
        if clipping_threshold:
            size = size * shrinkage(_rms(u), clipping_threshold)
        if multiply_by_parameter_scale:
            size = size * tf.maximum(_rms(decayed if decay_first else w.value), min_parameter_scale)
        mean_step = tuple(momentum * mean + (1 - momentum) * size * u for mean in mean_step)
        return (decayed - (mean_step[0] if has_momentum else size * u), rows, columns, v, *mean_step)

    slots = {
        "v_rows": mean_over(1),
        "v_columns": mean_over(0),
        "v": Slot(shape=lambda shape: None if axes_of(shape) else shape),
    }
    unshardable = dict.fromkeys(("v_rows", "v_columns"), _FACTORED)
    if relative_step and (clipping_threshold or multiply_by_parameter_scale):
        unshardable.update(dict.fromkeys(("v", "momentum"), _RELATIVE))
    return UpdateRule(
        "Adafactor",
        update,
        {**slots, "momentum": Slot()} if has_momentum else slots,
        squares=tuple(slots),
        scalars={"t": (1.0, lambda scalars: scalars["t"] + 1)},
        unfit=tiny_roots(epsilon**0.5, *slots, least="1e-12"),
        unshardable=unshardable,
    )


def _rms(x: tf.Tensor) -> tf.Tensor:
    return norm(x) / max(x.shape.num_elements(), 1) ** 0.5
