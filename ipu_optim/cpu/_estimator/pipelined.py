"""`IPUPipelineEstimator`: the model function gives the arguments of `pipeline()`."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import tensorflow as tf

from ipu_optim.cpu._engine import arguments
from ipu_optim.cpu._estimator import base
from ipu_optim.cpu.gradient_accumulation import GradientAccumulationReductionMethod as Method
from ipu_optim.cpu.ops import pipelining_ops


class _Fields(NamedTuple):
    mode: str
    computational_stages: Sequence[Any]
    gradient_accumulation_count: int
    eval_metrics_fn: Any
    optimizer_function: Any
    device_mapping: Sequence[Any] | None
    loss_accumulator_dtype: Any
    training_hooks: Any
    evaluation_hooks: Any
    prediction_hooks: Any
    reduction_method: Method | str
    pipeline_op_kwargs: dict[str, Any]


class IPUPipelineEstimatorSpec(_Fields):
    """A pipeline. Other keywords go to `pipeline()`, so a factory's `**pipeline_kwargs` fit here too.

    `eval_metrics_fn` runs on the host. It takes the last stage's results for a whole loop, and returns a dict of
    metrics with a tensor under "loss".
    """

    def __new__(
        cls,
        mode: str,
        computational_stages: Sequence[Any],
        gradient_accumulation_count: int | None = None,
        eval_metrics_fn: Callable[..., Any] | None = None,
        optimizer_function: Callable[..., Any] | None = None,
        device_mapping: Sequence[Any] | None = None,
        loss_accumulator_dtype: Any = None,
        training_hooks: Any = None,
        evaluation_hooks: Any = None,
        prediction_hooks: Any = None,
        reduction_method: Method | str = Method.SUM,
        **pipeline_op_kwargs: Any,
    ) -> IPUPipelineEstimatorSpec:
        if mode == base.TRAIN and optimizer_function is None:
            raise ValueError("To train, the spec needs an optimizer_function.")
        if mode == base.EVAL and eval_metrics_fn is None:
            raise ValueError("To evaluate, the spec needs an eval_metrics_fn.")
        if not gradient_accumulation_count:
            raise ValueError("gradient_accumulation_count is missing. Give it to the spec in every mode.")
        if "accumulate_outfeed" in pipeline_op_kwargs:
            raise ValueError("IPUPipelineEstimator sets accumulate_outfeed itself. Remove it from the spec.")
        return super().__new__(
            cls,
            mode,
            computational_stages,
            gradient_accumulation_count,
            eval_metrics_fn,
            optimizer_function,
            device_mapping,
            loss_accumulator_dtype,
            training_hooks,
            evaluation_hooks,
            prediction_hooks,
            reduction_method,
            pipeline_op_kwargs,
        )


class IPUPipelineEstimator(base.DeviceEstimator):
    """Runs the pipeline that `model_fn` describes. Its first stage takes the elements of the dataset."""

    def __init__(
        self,
        model_fn: Callable[..., IPUPipelineEstimatorSpec],
        model_dir: str | None = None,
        config: Any = None,
        params: dict[str, Any] | None = None,
        warm_start_from: Any = None,
    ) -> None:
        base.check(model_fn, config, params)
        super().__init__(_build, model_fn, config, params, {}, model_dir=model_dir, warm_start_from=warm_start_from)


def _build(run: base.Run) -> tuple[Any, dict[str, Any]]:
    specs = []

    def program() -> tf.Operation:
        specs.append(_call_model(run))
        return _pipeline(run, specs[0])

    done = run.compile(program)
    (spec,), results = specs, run.dequeue(after=done)
    with tf.device(base.HOST):
        if run.mode == base.TRAIN:
            loss = tf.reduce_mean(tf.cast(results, tf.float32)) / spec.gradient_accumulation_count
            return spec, {"loss": loss, "train_op": done}
        return spec, _metrics(spec, results) if run.mode == base.EVAL else _predictions(results)


def _call_model(run: base.Run) -> IPUPipelineEstimatorSpec:
    if base.takes(run.model_fn, "features") or base.takes(run.model_fn, "labels"):
        raise ValueError("The features and labels go to the first stage. Remove them from model_fn's arguments.")
    spec, shards = run.spec(), run.config.ipu_run_config.num_shards
    if not isinstance(spec, IPUPipelineEstimatorSpec):
        raise TypeError(f"model_fn must return an IPUPipelineEstimatorSpec, not a {type(spec).__name__}.")
    mapping = range(len(spec.computational_stages)) if spec.device_mapping is None else spec.device_mapping
    if any(isinstance(device, list) for device in mapping):
        raise TypeError("IPUPipelineEstimator has no concurrent stages. Give one IPU for each stage in device_mapping.")
    used = len(set(mapping))
    if not shards // 2 < used <= shards:
        raise ValueError(
            f"The pipeline uses {used} IPU(s), but num_shards is {shards}. Set it to {1 << (used - 1).bit_length()}."
        )
    return spec


def _pipeline(run: base.Run, spec: IPUPipelineEstimatorSpec) -> tf.Operation:
    iterations, count = run.config.ipu_run_config.iterations_per_loop, spec.gradient_accumulation_count
    if iterations % count:
        raise ValueError(
            f"iterations_per_loop is {iterations}: give a multiple of gradient_accumulation_count, which is {count}."
        )
    training = {
        "optimizer_function": spec.optimizer_function,
        "reduction_method": spec.reduction_method,
        "outfeed_loss": True,
        "accumulate_outfeed": True,
        "accumulate_outfeed_dtype": spec.loss_accumulator_dtype,
    }
    return pipelining_ops.pipeline(
        spec.computational_stages,
        count,
        repeat_count=iterations // count,
        infeed_queue=run.infeed,
        outfeed_queue=run.outfeed,
        device_mapping=spec.device_mapping,
        **(training if run.mode == base.TRAIN else {}),
        **spec.pipeline_op_kwargs,
    )


def _metrics(spec: IPUPipelineEstimatorSpec, results: Any) -> dict[str, Any]:
    tensors, named = arguments.spread(results)
    metrics = spec.eval_metrics_fn(*tensors, **named)
    if not isinstance(metrics, dict):
        raise TypeError(f"eval_metrics_fn must return a dict, not a {type(metrics).__name__}.")
    if "loss" not in metrics:
        raise KeyError(f"eval_metrics_fn must return a tensor under 'loss', but has only {sorted(metrics)}.")
    return {"loss": metrics["loss"], "eval_metric_ops": {name: x for name, x in metrics.items() if name != "loss"}}


def _predictions(results: Any) -> dict[str, Any]:
    listed = arguments.as_list(results)
    if len(listed) != 1:
        raise ValueError(f"To predict, the last stage must return one tensor or a dict, not {len(listed)} tensors.")
    return {"predictions": listed[0]}
