"""A model with its data, ready to run: the executions of an epoch, and the callbacks around their steps."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Callable, Iterator

import tensorflow as tf

from ipu_optim._compat.keras import steps_per_execution
from ipu_optim.cpu import ipu_infeed_queue
from ipu_optim.cpu._compat import keras_loops
from ipu_optim.cpu._engine import watching
from ipu_optim.cpu.keras._model import assignments, building, checks, programs, training
from ipu_optim.cpu.keras._model.extension import extension_of
from ipu_optim.cpu.keras._model.layout import Layout
from ipu_optim.cpu.keras._model.programs import PREDICT, TRAIN
from ipu_optim.cpu.keras.extensions.data_adapter import IPUDataHandler

_STOP = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}


class Run:
    """Making one raises for what an IPU would not run, before any callback is called or data are read."""

    def __init__(self, model: Any, kind: str, **data: Any) -> None:
        self._model, self._kind, self._extension = model, kind, extension_of(model)
        checks.check_methods(model, kind)
        self._data = IPUDataHandler(**data, steps_per_execution=steps_per_execution(model), replication_factor=None)
        spec = self._data.element_spec
        building.build_for(model, spec, kind == TRAIN)
        listed = assignments.in_force(model)
        layout = Layout(model, listed) if listed else None
        if layout:
            checks.check_methods(model, kind, pipelined=True)
            layout.check_runs()
        replicas = checks.replicas_for(model, layout)
        checks.check_metric_reduction(model, replicas, bool(layout))
        self._data.set_replication_factor(replicas)
        self.steps, per_execution = self._data.inferred_steps, self._data.steps_per_execution_value
        count = checks.count_for(model, per_execution, bool(layout)) if kind == TRAIN else 1
        if kind == TRAIN:
            checks.check_optimizer(model, count, bool(layout))
        watcher = watching.current()
        if watcher and kind == TRAIN:
            watcher.see_keras(training.described(model, count, replicas, is_pipelined=bool(layout)))
        self._work = programs.Work(kind, spec, per_execution, count, replicas)
        if kind != PREDICT:
            keras_loops.build_compiled_parts(model, spec)
        self.program = programs.program_for(model, self._work, layout)
        if kind == PREDICT:
            self.program.trace()
        self._counter = keras_loops.step_counter(model, kind)
        self._is_reading = False

    def __enter__(self) -> Run:
        setattr(self._model, _STOP[self._kind], False)
        if self._counter is not None:
            self._counter.assign(0)
        return self

    def __exit__(self, *_: object) -> None:
        self.program.release()

    def epoch(self, begin: Callable[[int], Any], end: Callable[[int, Any], Any]) -> Iterator[Any]:
        """Run an epoch, and yield what each execution puts out: the predictions of all its steps, or the last logs."""
        if self._data.restarts or not self._is_reading:
            self.program.read(self._data.dataset)
            self._is_reading = True
        settings = self._extension.settings
        sums_outfeed = settings.pipelining_accumulate_outfeed and self._kind != PREDICT
        on_thread = settings.asynchronous_callbacks and not sums_outfeed
        reported: Future[None] | None = None
        with ThreadPoolExecutor(1, initializer=keras_loops.summary_carrier()) as thread:
            for step in self._data.steps():
                if not on_thread:
                    begin(step)
                rows, last = self._execute()
                result = tf.nest.map_structure(_merged, rows) if self._kind == PREDICT else last
                if not on_thread:
                    end(step + self._work.steps - 1, result)
                else:
                    if reported:
                        reported.result()
                    reported = thread.submit(self._report_each, step, rows, begin, end)
                yield result
                if getattr(self._model, _STOP[self._kind]):
                    break
            if reported:
                reported.result()

    def _execute(self) -> tuple[Any, Any]:
        try:
            outputs = self.program()
        except tf.errors.InvalidArgumentError as error:
            if ipu_infeed_queue._DRY not in error.message:
                raise
            message = "The data ran out, which aborts the process on an IPU. Repeat the dataset, or run fewer steps."
            raise tf.errors.InvalidArgumentError(None, None, message) from None
        if self._counter is not None:
            self._counter.assign_add(self._work.steps)
        return outputs

    def _report_each(self, first: int, rows: Any, begin: Callable[[int], Any], end: Callable[[int, Any], Any]) -> None:
        columns = [tf.unstack(each) for each in tf.nest.flatten(rows)]
        for index in range(self._work.steps * self._work.replicas):
            step = first + index // self._work.replicas
            begin(step)
            end(step, tf.nest.pack_sequence_as(rows, [column[index] for column in columns]))


def _merged(rows: tf.Tensor) -> tf.Tensor:
    """Join the batches of several steps."""
    return tf.reshape(rows, [-1, *rows.shape[2:]])
