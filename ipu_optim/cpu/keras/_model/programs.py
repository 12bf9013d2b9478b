"""One execution of `fit`, `evaluate` or `predict`, as a program of the device between an infeed and an outfeed."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import tensorflow as tf

from ipu_optim._compat.keras import IS_KERAS_3
from ipu_optim.cpu import _compat, loops
from ipu_optim.cpu._compat import keras_loops
from ipu_optim.cpu._engine import arithmetic, markers, system
from ipu_optim.cpu.eager.backprop import GradientCaptureContext
from ipu_optim.cpu.ipu_infeed_queue import IPUInfeedQueue
from ipu_optim.cpu.ipu_outfeed_queue import IPUOutfeedQueue
from ipu_optim.cpu.keras._model import comparing, stages, tracing, training
from ipu_optim.cpu.keras._model.extension import extension_of
from ipu_optim.cpu.keras._model.layout import Layout
from ipu_optim.cpu.keras._model.settings import ReplicatedMetricReductionMethod as Reduction
from ipu_optim.cpu.keras._model.settings import known_keywords
from ipu_optim.cpu.ops import all_to_all_op, cross_replica_ops, pipelining_ops

TRAIN, TEST, PREDICT = "train", "test", "predict"


class Work(NamedTuple):
    kind: str
    batch_spec: Any
    steps: int
    """For one replica, in one execution."""
    accumulated: int
    """Micro-batches per update."""
    replicas: int


def program_for(model: Any, work: Work, layout: Layout | None) -> Program:
    """A program lasts as long as the function that stock Keras would run, which `compile` throws away."""
    getattr(model, f"make_{work.kind}_function")()
    stock = getattr(model, f"{work.kind}_function")
    key = work, stock, system.state.configuration, arithmetic.is_the_ipus() and system.state.behaviour
    programs = extension_of(model).programs
    if work.kind not in programs or programs[work.kind][0] != key:
        programs[work.kind] = key, Program(model, work, layout)
    return programs[work.kind][1]


class Program:
    """It is traced when it first runs, since callbacks may change the model until then."""

    def __init__(self, model: Any, work: Work, layout: Layout | None) -> None:
        self._model, self._work, self._layout = model, work, layout
        self._extension = extension_of(model)
        self._settings = self._extension.settings
        self._resets_seen = -1
        infeed = known_keywords(self._settings.infeed_kwargs, IPUInfeedQueue, "set_infeed_queue_options")
        outfeed = known_keywords(self._settings.outfeed_kwargs, IPUOutfeedQueue, "set_outfeed_queue_options")
        self._infeed = IPUInfeedQueue(_empty_dataset(tf.nest.flatten(work.batch_spec)), **infeed)
        self._infeed.initializer  # noqa: B018  (it raises for a dtype that no infeed takes)
        self._outfeed = IPUOutfeedQueue(**outfeed)
        self._structure: Any = None
        # TensorFlow counts traces by code object, which all programs share.
        self.function = tf.function(functools.partial(self._execution), autograph=False)
        self._concrete: Any = None

    def read(self, dataset: tf.data.Dataset) -> None:
        """Take the next batches from the start of this dataset."""
        self._infeed._restart(_compat.without_tuning_thread(dataset))

    def release(self) -> None:
        self._infeed._restart(self._infeed._dataset)
        self._outfeed.deleter  # noqa: B018

    def trace(self) -> None:
        if self._concrete is None:
            if self._layout:
                comparing.warn_of_differences(self._model, self._layout, self._work.batch_spec, self._work.kind)
            self._concrete = self.function.get_concrete_function(tf.TensorSpec([], tf.bool))
            self._flags = tf.constant(False), tf.constant(True)

    def __call__(self) -> tuple[Any, Any]:
        """Return the outputs of all steps along a first axis, replica after replica within a step, and the last."""
        self.trace()
        was_reset, self._resets_seen = self._resets_seen != self._extension.metric_resets, self._extension.metric_resets
        rows, last = self._concrete(self._flags[was_reset])
        return tf.nest.pack_sequence_as(self._structure, rows), tf.nest.pack_sequence_as(self._structure, last)

    def _execution(self, was_reset: tf.Tensor) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        def computation() -> tf.Tensor:
            if self._work.replicas > 1 and self._work.kind != PREDICT:
                self._share_metrics(was_reset)
            with tf.control_dependencies([self._pipeline(self._layout) if self._layout else self._loop()]):
                return tf.constant(True)

        done = self._model.distribute_strategy.run(computation)
        if not tf.nest.flatten(self._structure):
            return [], []
        with tf.control_dependencies([done]):
            taken = tf.nest.flatten(self._outfeed.dequeue())
        total = self._work.steps * self._work.replicas
        rows = [tf.reshape(x, [total, *spec.shape]) for x, spec in zip(taken, tf.nest.flatten(self._structure))]
        return rows, [x[-1] for x in rows]

    def _share_metrics(self, was_reset: tf.Tensor) -> None:
        """A reset reaches the first replica's variables. The others would miss one that left those as they were."""
        model = self._model

        def measure(batch: Any) -> None:
            x, y, weight = keras_loops.unpacked(batch)
            keras_loops.loss_and_logs(model, x, y, keras_loops.forward(model, x, False), weight, False)

        if not IS_KERAS_3:  # Keras 2 makes its metrics when they are first used.
            tracing.traced(measure, self._work.batch_spec)
        is_first = tf.equal(markers.replica_index(), 0)
        for variable in keras_loops.metric_variables(model):
            firsts = markers.replica_sum(tf.where(is_first, variable, tf.zeros_like(variable)), None)
            variable.assign(tf.where(was_reset, firsts, variable))

    def _loop(self) -> tf.Operation:
        model, work = self._model, self._work

        def step(*tensors: tf.Tensor) -> tf.Operation:
            batch = tf.nest.pack_sequence_as(work.batch_spec, list(tensors))
            with _compat.autograph_enabled():
                if work.kind == TRAIN:
                    outputs = training.train_step(model, batch, work.accumulated)
                else:
                    outputs = _compat.converted_like_caller(getattr(model, f"{work.kind}_step"))(batch)
            flat = self._flat(tf.nest.map_structure(self._over_replicas, outputs))
            return self._outfeed.enqueue(flat) if flat else tf.no_op()

        return loops.repeat(work.steps, step, infeed_queue=self._infeed)

    def _over_replicas(self, value: Any) -> Any:
        method, replicas = self._settings.replicated_metric_reduction_method, self._work.replicas
        if replicas == 1 or method is Reduction.NONE:
            return value
        if method is Reduction.LIST:
            return all_to_all_op.all_gather(value, replicas)
        return (
            cross_replica_ops.cross_replica_sum if method is Reduction.SUM else cross_replica_ops.cross_replica_mean
        )(value)

    def _pipeline(self, layout: Layout) -> tf.Operation:
        model, work, settings = self._model, self._work, self._settings
        trains = work.kind == TRAIN

        def finish(x: Any, y: Any, predicted: Any, weight: Any) -> list[tf.Tensor]:
            if work.kind == PREDICT:
                return self._flat(predicted)
            loss, logs = training.loss_and_logs(model, x, y, predicted, weight, trains)
            if trains and loss is None:
                raise ValueError(training.NO_LOSS.format(model.name))
            flat = self._flat(logs)
            mask[:] = [True, *[False] * len(flat)]
            return [loss, *flat] if trains else flat

        def optimizer_function(loss: tf.Tensor, *_: Any) -> Any:
            with GradientCaptureContext() as context:  # It collects until the pipeline has read it.
                return pipelining_ops.OptimizerFunctionOutput(
                    training.Shim(model), loss, gradient_capture_context=context
                )

        mask = [True]  # How many metrics there are only shows in the last stage.
        keywords = known_keywords(settings.pipelining_kwargs, pipelining_ops.pipeline, "set_pipelining_options")
        return pipelining_ops.pipeline(
            stages.Stages(model, layout, work.batch_spec, work.kind, finish).functions(),
            gradient_accumulation_count=work.accumulated if trains else work.steps,
            repeat_count=work.steps // work.accumulated if trains else 1,
            infeed_queue=self._infeed,
            outfeed_queue=self._outfeed,
            optimizer_function=optimizer_function if trains else None,
            outfeed_mask=mask if trains else None,
            device_mapping=settings.pipelining_device_mapping,
            reduction_method=settings.gradient_accumulation_reduction_method,
            **{"gradient_accumulation_for_captured_grads": False, **keywords},
        )

    def _flat(self, outputs: Any) -> list[tf.Tensor]:
        """Note the structure of a step's outputs, and return them as a list."""
        flat = tf.nest.flatten(outputs)
        if self._work.kind == PREDICT:
            _check_predictions(flat)
        flat = [tf.convert_to_tensor(each) for each in flat]
        self._structure = tf.nest.pack_sequence_as(outputs, [tf.TensorSpec(x.shape, x.dtype) for x in flat])
        return flat


def _check_predictions(outputs: list[Any]) -> None:
    for output in outputs:
        if not isinstance(output, tf.Tensor) or not output.shape.is_fully_defined():
            raise ValueError(f"An IPU returns dense tensors of static shape, not {output}. Pad it, or leave it out.")


def _empty_dataset(specs: list[tf.TensorSpec]) -> tf.data.Dataset:
    """Stages and loops take a flat element, whatever the structure of the dataset that is read later."""
    return tf.data.Dataset.from_tensor_slices(tuple(tf.zeros([0, *spec.shape], spec.dtype) for spec in specs))
