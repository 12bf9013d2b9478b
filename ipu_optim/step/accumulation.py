"""Taking gradients over from whatever has accumulated them: a pipeline, a wrapper, or the step's own windows."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim import _compat, schema
from ipu_optim.errors import ConfigError
from ipu_optim.spec.options import Options
from ipu_optim.step.gradients import Gradients
from ipu_optim.targets import Accumulation

_FIX = "Pass **optimizer_function.pipeline_kwargs to pipeline()."
_COUNT_IN_KERAS = "Leave it out, or give the model's gradient_accumulation_steps_per_replica."
_SUMS_IN_KERAS = (
    "Pass gradient_accumulation_reduction_method='running_mean' where you set the model's count, or else float32 as "
    "gradient_accumulation_dtype to set_pipelining_options, or as dtype to set_gradient_accumulation_options."
)


def completed(options: Options, outside: Accumulation | None) -> Accumulation:
    """Fill in what is not known with what the options ask for. A count that remains unknown is taken for 1.

    The count is then that of all the micro-batches in an update.
    """
    how = outside or Accumulation()
    count = options.gradient_accumulation_count or (1 if how.count is None else how.count)
    return how._replace(
        count=count if how.serial == 1 else count * how.serial,
        serial=1,
        method=how.method or options.accumulation_method,
    )


def multiple(how: Accumulation) -> Any:
    """Return how many times the mean of the micro-batches an accumulated gradient is."""
    return _number(how.count) if how.method == "SUM" else 1


def divisor(options: Options, how: Accumulation) -> Any:
    """Return what an accumulated gradient is divided by, to be the mean or the sum that the options ask for."""
    if options.reduction == "sum":
        return 1 if how.method == "SUM" else 1 / _number(how.count)
    return multiple(how)


def for_exchange(gradients: Gradients, options: Options, how: Accumulation) -> tuple[Gradients, Any]:
    """Return the gradients in `gradient_dtype`, and what to multiply them by to get the given ones back.

    Sums that must be narrowed become means first, which fit.
    """
    dtype = tf.as_dtype(options.gradient_dtype)
    if all(value.dtype == dtype for value in gradients.values):
        return gradients, 1
    share, values = 1 / multiple(how), []
    for value in gradients.values:
        with _compat.colocated(value):
            values.append(tf.cast(tf.cast(value, tf.float32) * share, dtype))
    return gradients._replace(values=values), multiple(how)


def check_accumulators(options: Options, outside: Accumulation, dtypes: set[tf.DType]) -> None:
    """Refuse float16 sums whose overflow nothing would see or prevent. `dtypes` are those of the accumulators."""
    sums = outside.method == "SUM" and (tf.is_tensor(outside.count) or outside.count != 1 or outside.serial != 1)
    if sums and tf.float16 in dtypes and options.reduction == "mean" and not options.dynamic_scale:
        fix = f"Accumulate in float32, or as a running mean, which gradient_dtype='float16' asks for. {_FIX}"
        raise ConfigError(
            "Micro-batches are summed in float16 accumulators, which overflow long before their mean would. "
            f"{_SUMS_IN_KERAS if outside.by_keras else fix} With loss_scale='auto', the sums are kept in range."
        )


def _number(count: Any) -> Any:
    return tf.cast(count, tf.float32) if tf.is_tensor(count) else count


def check_count(options: Options, outside: Accumulation) -> list[tf.Operation]:
    """Refuse a pipeline that has another count than the options. A run-time count gets an assertion."""
    count = options.gradient_accumulation_count
    if count is None or outside.count is None:
        return []
    if tf.is_tensor(outside.count):
        message = f"gradient_accumulation_count is {count} in the factory. {_FIX} The pipeline's count is"
        name = "gradient_accumulation_count_differs_from_the_pipeline"  # All that an IPU shows.
        return [tf.debugging.Assert(tf.equal(outside.count, count), [message, outside.count], name=name)]
    if outside.count != count:
        who, fix = ("model", _COUNT_IN_KERAS) if outside.by_keras else ("pipeline", _FIX)
        problem = f"the {who} accumulates {outside.count} micro-batches. {fix}"
        schema.refuse("gradient_accumulation_count", count, problem)
    return []
