"""`IPUEstimator`: the model function is the body of a loop."""

from __future__ import annotations

import inspect
from typing import Any, Callable, NamedTuple

import tensorflow as tf

from ipu_optim.cpu import loops
from ipu_optim.cpu._compat import estimators
from ipu_optim.cpu._engine import arguments, markers
from ipu_optim.cpu._engine.passes.library import Library
from ipu_optim.cpu._estimator import base
from ipu_optim.cpu.ops import cross_replica_ops

v1 = tf.compat.v1


class _Fields(NamedTuple):
    mode: str
    predictions: Any
    loss: Any
    train_op: Any
    eval_metric_ops: Any
    eval_metrics: Any
    host_call: Any
    training_hooks: Any
    evaluation_hooks: Any
    prediction_hooks: Any


class IPUEstimatorSpec(_Fields):
    """An `EstimatorSpec` with two more fields, each a function for the host and the tensors that it takes."""

    def __new__(
        cls,
        mode: str,
        predictions: Any = None,
        loss: Any = None,
        train_op: Any = None,
        eval_metric_ops: Any = None,
        eval_metrics: Any = None,
        host_call: Any = None,
        training_hooks: Any = None,
        evaluation_hooks: Any = None,
        prediction_hooks: Any = None,
    ) -> IPUEstimatorSpec:
        estimators.require()
        hooks = dict(zip(base.HOOKS.values(), (training_hooks, evaluation_hooks, prediction_hooks)))
        checked = v1.estimator.EstimatorSpec(mode, predictions, loss, train_op, eval_metric_ops, **hooks)
        _check_pair("host_call", host_call, list)
        _check_pair("eval_metrics", eval_metrics, list, dict)
        stock = {name: value for name, value in checked._asdict().items() if name in cls._fields}
        return super().__new__(cls, **stock, eval_metrics=eval_metrics, host_call=host_call)


def _check_pair(key: str, pair: Any, *types: type) -> None:
    if pair is None:
        return
    message = f"{key} must be a tuple of a function and a {' or '.join(t.__name__ for t in types)} of tensors."
    if isinstance(pair, tuple) and len(pair) != 2:
        raise ValueError(message)
    if not (isinstance(pair, tuple) and callable(pair[0]) and isinstance(pair[1], types)):
        raise TypeError(message)


class IPUEstimator(base.DeviceEstimator):
    """Runs `model_fn` on `iterations_per_loop` batches at a time. The batch sizes are over all replicas."""

    def __init__(
        self,
        model_fn: Callable[..., Any],
        model_dir: str | None = None,
        config: Any = None,
        params: dict[str, Any] | None = None,
        warm_start_from: Any = None,
        train_batch_size: int | None = None,
        eval_batch_size: int | None = None,
        predict_batch_size: int | None = None,
    ) -> None:
        base.check(model_fn, config, params)
        _check_signature(model_fn, params)
        replicas, sizes = config.ipu_run_config.num_replicas, {}
        for mode, key, size in [
            (base.TRAIN, "train_batch_size", train_batch_size),
            (base.EVAL, "eval_batch_size", eval_batch_size),
            (base.PREDICT, "predict_batch_size", predict_batch_size),
        ]:
            if size is None:
                continue
            if "batch_size" in (params or ()):
                raise ValueError(f"Both {key} and params['batch_size'] are given. Keep one of them.")
            if size < 1 or size % replicas:
                raise ValueError(f"{key} is {size}: give a positive multiple of num_replicas, which is {replicas}.")
            sizes[mode] = size // replicas
        super().__init__(_build, model_fn, config, params, sizes, model_dir=model_dir, warm_start_from=warm_start_from)


def _check_signature(model_fn: Callable[..., Any], params: Any) -> None:
    if not base.takes(model_fn, "features"):
        raise ValueError("model_fn must have an argument named features.")
    if params is not None and not base.takes(model_fn, "params"):
        raise ValueError("The estimator was given params, so model_fn must have an argument named params.")
    for name, parameter in inspect.signature(model_fn).parameters.items():
        named = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        if named and base.takes(model_fn, name) and name not in ("features", "labels", "mode", "params", "config"):
            raise ValueError(f"model_fn takes {name}, which no estimator passes. Put it in params.")


def _build(run: base.Run) -> tuple[Any, dict[str, Any]]:
    return {base.TRAIN: _training, base.EVAL: _evaluation, base.PREDICT: _prediction}[run.mode](run)


def _training(run: base.Run) -> tuple[Any, dict[str, Any]]:
    ipus, specs = run.config.ipu_run_config, []

    def step(total: tf.Tensor, /, *element: Any, **named: Any) -> tf.Tensor:
        spec = _call_model(run, element, named)
        specs.append(spec)
        _check_training_graph(ipus.num_replicas)
        if getattr(spec, "host_call", None) and ipus.iterations_per_loop > 1:
            raise ValueError("host_call needs iterations_per_loop=1. In a longer loop, use an outfeed queue.")
        with tf.control_dependencies([spec.train_op]):
            return total + tf.cast(spec.loss, tf.float32)

    def program() -> list[tf.Tensor]:
        if ipus.iterations_per_loop > 1:
            return [_mean_of_loop(run, step)]
        element, named = arguments.spread(run.infeed._dequeue())
        loss = step(tf.constant(0.0), *element, **named)  # As on an IPU, the host gets the first replica's.
        _, sent = getattr(specs[0], "host_call", None) or (None, [])
        return [loss, *sent]

    loss, *sent = run.compile(program)
    train_op = loss
    if getattr(specs[0], "host_call", None):
        with tf.device(base.HOST):
            train_op = specs[0].host_call[0](*sent)
        if not (tf.is_tensor(train_op) or isinstance(train_op, tf.Operation)):
            raise TypeError(f"The function of host_call must return an op or a tensor, not {train_op!r}.")
    return specs[0], {"loss": loss, "train_op": train_op}


def _evaluation(run: base.Run) -> tuple[Any, dict[str, Any]]:
    specs = []

    def step(total: tf.Tensor, /, *element: Any, **named: Any) -> list[Any]:
        spec = _call_model(run, element, named)
        specs.append(spec)
        on_host = getattr(spec, "eval_metrics", None)
        if bool(on_host) == bool(spec.eval_metric_ops):
            raise ValueError("To evaluate, the spec needs either eval_metric_ops or eval_metrics, and not both.")
        sent = on_host[1] if on_host else {name: _updated(name, pair) for name, pair in spec.eval_metric_ops.items()}
        return [total + tf.cast(spec.loss, tf.float32), run.outfeed.enqueue(sent)]

    (loss,) = run.compile(lambda: _mean_of_loop(run, step))
    with tf.device(base.HOST):
        if getattr(specs[0], "eval_metrics", None):
            tensors, named = arguments.spread(run.dequeue(after=loss))
            metrics = specs[0].eval_metrics[0](*tensors, **named)
        else:  # Read once, at the end: the mean over replicas of each one's last value.
            metrics = {name: (tf.reduce_mean(x[-1]), tf.no_op()) for name, x in run.outfeed.dequeue().items()}
    return specs[0], {"loss": loss, "eval_metric_ops": metrics}


def _updated(name: str, metric: Any) -> tf.Tensor:
    if not (isinstance(metric, tuple) and tf.is_tensor(metric[1])):
        raise TypeError(
            f"The update of the metric {name!r} must be a tensor with its new value, as in tf.compat.v1.metrics. "
            "Compute any other kind on the host, with eval_metrics."
        )
    return metric[1]


def _prediction(run: base.Run) -> tuple[Any, dict[str, Any]]:
    specs = []

    def step(*element: Any, **named: Any) -> tf.Operation:
        specs.append(_call_model(run, element, named))
        return run.outfeed.enqueue(specs[0].predictions)

    done = run.compile(lambda: loops.repeat(run.config.ipu_run_config.iterations_per_loop, step, [], run.infeed))
    return specs[0], {"predictions": run.dequeue(after=done)}


def _mean_of_loop(run: base.Run, step: Callable[..., Any]) -> tf.Tensor:
    count = run.config.ipu_run_config.iterations_per_loop
    return cross_replica_ops.cross_replica_mean(loops.repeat(count, step, [0.0], run.infeed)) / count


def _call_model(run: base.Run, element: tuple[Any, ...], named: dict[str, Any]) -> Any:
    features, labels = (*element, None)[:2] if element else (named, None)
    if run.mode == base.PREDICT:
        labels = None
    if labels is not None and not base.takes(run.model_fn, "labels"):
        raise ValueError("input_fn returns labels, so model_fn must have an argument named labels.")
    spec = run.spec(features=features, labels=labels)
    if not isinstance(spec, (IPUEstimatorSpec, v1.estimator.EstimatorSpec)):
        raise ValueError(f"model_fn must return an IPUEstimatorSpec or an EstimatorSpec, not {spec!r}.")
    for field in {base.TRAIN: ("loss", "train_op"), base.EVAL: ("loss",), base.PREDICT: ("predictions",)}[run.mode]:
        if getattr(spec, field) is None:
            raise ValueError(f"In the mode {run.mode!r} the spec needs {field}. Give it the mode that model_fn got.")
    return spec


def _check_training_graph(replicas: int) -> None:
    graph = v1.get_default_graph()
    for op in graph.get_operations():
        if op.type == "AssignAddVariableOp" and _is_global_step(op.inputs[0]):
            raise ValueError(
                "model_fn advances the global step, which IPUEstimator does itself. Do not give that variable to "
                "minimize(), apply_gradients() or a factory."
            )
    if replicas > 1 and not _exchanges(graph):
        raise ValueError(
            f"With {replicas} replicas, IPUEstimator must find a sum over them outside any branch or function. Use a "
            "factory's optimizer(), or CrossReplicaOptimizer. To accumulate, wrap that in "
            "GradientAccumulationOptimizerV2."
        )


def _is_global_step(handle: tf.Tensor) -> bool:
    while handle.graph.building_function:
        outer = [outside for outside, inside in handle.graph.captures if inside is handle]
        if not outer:
            return False
        handle = outer[0]
    return handle is v1.train.get_global_step(handle.graph).handle


def _exchanges(graph: tf.Graph) -> bool:
    """Whether there is a sum over replicas where the SDK looks for one: in the step itself, or its weight update."""
    nodes = [op.node_def for op in graph.get_operations()]
    for update in [node for node in nodes if markers.is_weight_update(node)]:
        name = update.attr["then_branch"].func.name
        nodes += Library.read(graph, name).functions[name].node_def
    return any(markers.kind(node) == markers.SUM for node in nodes)
