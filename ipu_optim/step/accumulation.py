"""Who sums the micro-batches: a pipeline or accumulation wrapper around the step, or else the step itself."""

from __future__ import annotations

from typing import Callable, Sequence

import tensorflow as tf

from ipu_optim import schema
from ipu_optim.spec.options import Options
from ipu_optim.step.store import Store
from ipu_optim.target import Accumulation, assume_equal_across_replicas

SLOT = "micro_batch_sum"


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


def state(store: Store, weights: Sequence[tf.Variable]) -> tuple[tf.Variable, list[tf.Variable]]:
    """Return the count of micro-batches since the last update, and their sums."""
    return store._scalar("micro_batches", dtype=tf.int32), [store._slot(weight, SLOT) for weight in weights]


def accumulate(
    store: Store,
    count: int,
    gradients: Sequence[tf.Tensor],
    weights: Sequence[tf.Variable],
    apply: Callable[[Sequence[tf.Tensor]], tf.Operation],
) -> tf.Operation:
    """Add one micro-batch to the sums, and at every `count`-th call hand them to `apply`."""
    seen, sums = state(store, weights)
    totals = [total + gradient for total, gradient in zip(sums, gradients)]
    position = (seen + 1) % count

    def finish(done: Sequence[tf.Operation], values: Sequence[tf.Tensor]) -> tf.Tensor:
        with tf.control_dependencies(done):
            stored = [total.assign(value) for total, value in zip([seen, *sums], [position, *values])]
        with tf.control_dependencies([tf.group(stored)]):
            return tf.identity(True)

    return tf.group(
        tf.cond(
            assume_equal_across_replicas(tf.equal(position, 0)),
            lambda: finish([apply(totals)], [tf.zeros_like(total) for total in totals]),
            lambda: finish([], totals),
        )
    )
