"""Agreeing with a pipeline or an accumulation wrapper that has added the micro-batches up."""

from __future__ import annotations

import tensorflow as tf

from ipu_optim import schema
from ipu_optim.spec.options import Options
from ipu_optim.targets import Accumulation


def check_agreement(options: Options, outside: Accumulation) -> list[tf.Operation]:
    """Refuse a pipeline that accumulates otherwise than the options say. A run-time count gets an assertion."""
    count, fix = options.gradient_accumulation_count, "Pass **optimizer_function.pipeline_kwargs to pipeline()."
    if outside.method not in (None, "SUM") and not options.weighted and (count or options.reduction == "sum"):
        problem = f"the factory expects summed micro-batches, but reduction_method is {outside.method}. {fix}"
        schema.refuse("reduction", options.reduction, problem)
    if count is None or outside.count is None:
        return []
    if tf.is_tensor(outside.count):
        message = f"gradient_accumulation_count is {count} in the factory. {fix} The pipeline's count is"
        name = "gradient_accumulation_count_differs_from_the_pipeline"  # All that an IPU shows.
        return [tf.debugging.Assert(tf.equal(outside.count, count), [message, outside.count], name=name)]
    if outside.count != count:
        problem = f"the pipeline accumulates {outside.count} micro-batches. {fix}"
        schema.refuse("gradient_accumulation_count", count, problem)
    return []
