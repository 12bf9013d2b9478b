"""What the two estimators share: the infeed, the count of steps, and predictions one by one."""

from __future__ import annotations

import inspect
import itertools
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple

import tensorflow as tf

from ipu_optim.cpu import ipu_compiler, scopes
from ipu_optim.cpu._compat import estimators
from ipu_optim.cpu._estimator import run_config
from ipu_optim.cpu.ipu_infeed_queue import IPUInfeedQueue
from ipu_optim.cpu.ipu_outfeed_queue import IPUOutfeedQueue

v1 = tf.compat.v1

TRAIN, EVAL, PREDICT = "train", "eval", "infer"
"""The values of `tf.estimator.ModeKeys`."""
HOOKS = {TRAIN: "training_hooks", EVAL: "evaluation_hooks", PREDICT: "prediction_hooks"}
HOST = "/device:CPU:0"

_INPUT = ("ipu_optim", "estimator_input")
"""The key of a graph's collection, in which the input function leaves its dataset for the model function."""


def takes(function: Callable[..., Any], name: str) -> bool:
    """Whether an estimator passes this argument. One that `functools.partial` has filled is left as it is."""
    return name in inspect.signature(function).parameters and name not in getattr(function, "keywords", ())


def call(function: Callable[..., Any], **offered: Any) -> Any:
    return function(**{name: value for name, value in offered.items() if takes(function, name)})


class Run(NamedTuple):
    """One call of `train`, `evaluate` or `predict`, while its graph is built."""

    model_fn: Callable[..., Any]
    mode: str
    params: dict[str, Any]
    config: run_config.RunConfig
    infeed: IPUInfeedQueue
    outfeed: IPUOutfeedQueue

    def spec(self, **inputs: Any) -> Any:
        return call(self.model_fn, mode=self.mode, params=self.params, config=self.config, **inputs)

    def compile(self, program: Callable[[], Any]) -> Any:
        with scopes.ipu_scope(f"/device:IPU:{self.config.ipu_run_config.ordinal}"):
            return ipu_compiler.compile(program)

    def dequeue(self, after: Any) -> Any:
        with tf.control_dependencies(tf.nest.flatten(after)):
            return self.outfeed.dequeue()


Builder = Callable[[Run], "tuple[Any, dict[str, Any]]"]
"""Builds a run's program. It returns the user's spec, and the fields of the `EstimatorSpec` that runs on the host."""


class DeviceEstimator(estimators.Estimator):
    def __init__(
        self,
        build: Builder,
        model_fn: Callable[..., Any],
        config: Any,
        params: Any,
        batch_sizes: Mapping[str, int],
        **stock: Any,
    ) -> None:
        """`batch_sizes` has a replica's batch size for each mode in which `params` is to carry it."""

        def on_the_host(features: Any, labels: Any, mode: str, params: dict[str, Any], config: Any) -> Any:
            ipus, infeed = config.ipu_run_config, _infeed(config.ipu_run_config)
            run_config.configure(ipus)
            outfeed = IPUOutfeedQueue(device_ordinal=ipus.ordinal)
            spec, fields = build(Run(model_fn, mode, self._params_for(mode, params), config, infeed, outfeed))
            hooks = [_Feeding(infeed), *(getattr(spec, HOOKS[mode]) or ())]
            return v1.estimator.EstimatorSpec(mode, **fields, **{HOOKS[mode]: hooks})

        self._batch_sizes = batch_sizes
        super().__init__(model_fn=on_the_host, config=config, params=params or {}, **stock)

    def train(
        self,
        input_fn: Callable[..., Any],
        hooks: Any = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Any = None,
    ) -> DeviceEstimator:
        """Train in whole loops. A step is one batch on each replica, whether or not it ends in an update."""
        hooks = [*(hooks or ()), self._counting(steps, max_steps)]
        return super().train(self._recording(input_fn, TRAIN), hooks, steps, max_steps, saving_listeners)

    def evaluate(
        self,
        input_fn: Callable[..., Any],
        steps: int | None = None,
        hooks: Any = None,
        checkpoint_path: str | None = None,
        name: str | None = None,
    ) -> dict[str, Any]:
        hooks = [*(hooks or ()), self._counting(steps, None)]
        return super().evaluate(self._recording(input_fn, EVAL), steps, hooks, checkpoint_path, name)

    def predict(
        self,
        input_fn: Callable[..., Any],
        predict_keys: Any = None,
        hooks: Any = None,
        checkpoint_path: str | None = None,
        yield_single_examples: bool = True,
        num_predictions: int | None = None,
    ) -> Iterator[Any]:
        """Yield predictions. The end of the dataset is an error, so give `num_predictions` or stop before it."""
        recording = self._recording(input_fn, PREDICT)
        stacked = super().predict(recording, predict_keys, hooks, checkpoint_path, yield_single_examples)
        return itertools.islice(_unstacked(stacked), num_predictions)

    def _counting(self, steps: int | None, max_steps: int | None) -> _Counting:
        per_loop = self.config.ipu_run_config.iterations_per_loop
        if steps is None and max_steps is None:
            raise ValueError("An IPU cannot stop at the end of a dataset. Give the number of steps.")
        if steps is not None and steps <= 0:
            raise ValueError(f"steps is {steps}: give at least iterations_per_loop, which is {per_loop}.")
        if steps is not None and steps % per_loop:
            raise ValueError(f"steps is {steps}: give a multiple of iterations_per_loop, which is {per_loop}.")
        return _Counting(per_loop, steps, max_steps)

    def _params_for(self, mode: str, params: dict[str, Any]) -> dict[str, Any]:
        return {**params, "batch_size": self._batch_sizes[mode]} if mode in self._batch_sizes else params

    def _recording(self, input_fn: Callable[..., Any], mode: str) -> Callable[..., tf.data.Dataset]:
        """A stock estimator gives the model function one element, and an infeed needs the dataset itself."""
        if mode in self._batch_sizes and not takes(input_fn, "params"):
            raise ValueError("The estimator was given a batch size. Let input_fn take params, and read it there.")

        def recording(params: dict[str, Any], config: Any) -> tf.data.Dataset:
            dataset = call(input_fn, mode=mode, params=self._params_for(mode, params), config=config)
            if not hasattr(dataset, "make_initializable_iterator") and not isinstance(dataset, tf.data.Dataset):
                raise ValueError(f"input_fn must return a tf.data.Dataset, not a {type(dataset).__name__}.")
            v1.add_to_collection(_INPUT, dataset)
            return dataset

        return recording


def check(model_fn: Any, config: Any, params: Any) -> None:
    estimators.require()
    if not callable(model_fn):
        raise ValueError(f"model_fn must be a function, not {model_fn!r}.")
    if not isinstance(config, run_config.RunConfig):
        raise ValueError(f"config must be an ipu.ipu_run_config.RunConfig, not a {type(config).__name__}.")
    if params is not None and not isinstance(params, dict):
        raise ValueError(f"params must be a dict, not a {type(params).__name__}.")
    if "input_fn" in (params or ()):
        raise ValueError("Graphcore's estimators keep the key 'input_fn' of params for themselves. Rename yours.")
    if config.train_distribute or config.eval_distribute:
        raise NotImplementedError(
            "The CPU fallback runs an estimator in one process. Remove train_distribute and eval_distribute, and "
            "use IPURunConfig.num_replicas."
        )


def _infeed(config: run_config.IPURunConfig) -> IPUInfeedQueue:
    datasets = v1.get_collection(_INPUT)
    if not datasets:
        raise NotImplementedError(
            "An IPU estimator's model reads an infeed, so it runs only in train, evaluate and predict. To export it, "
            "give the same model_dir to a tf.estimator.Estimator whose model_fn calls the model directly."
        )
    return IPUInfeedQueue(datasets[-1], config.ordinal, config.prefetch_depth)


def _unstacked(stacks: Iterable[Any]) -> Iterator[Any]:
    """Take off the axis that the outfeed adds."""
    for stack in stacks:
        if isinstance(stack, dict):
            yield from (dict(zip(stack, row)) for row in zip(*stack.values()))
        else:
            yield from stack


class _Feeding(tf.compat.v1.train.SessionRunHook):
    def __init__(self, infeed: IPUInfeedQueue) -> None:
        self._start, self._stop = infeed.initializer, infeed.deleter

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self._start)

    def end(self, session: Any) -> None:
        session.run(self._stop)


class _Counting(tf.compat.v1.train.SessionRunHook):
    """Advances the global step on the host after each loop, and stops the run."""

    def __init__(self, per_loop: int, steps: int | None, last: int | None) -> None:
        self._per_loop, self._steps, self._last = per_loop, steps, last

    def begin(self) -> None:
        self._step = v1.train.get_global_step()
        self._advance = self._step.assign_add(self._per_loop)

    def after_create_session(self, session: Any, coord: Any) -> None:
        self._reached = session.run(self._step)
        self._last = self._last or self._reached + self._steps

    def after_run(self, run_context: Any, run_values: Any) -> None:
        expected, self._reached = self._reached + self._per_loop, run_context.session.run(self._advance)
        if self._reached != expected:
            raise ValueError(
                "The model changes the global step, which the estimator advances too, so the run would stop early. Do "
                "not give that variable to the optimizer as its global_step."
            )
        if self._reached >= self._last:
            run_context.request_stop()
