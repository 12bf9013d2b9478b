"""Measuring one variant of a program, in that program's own process."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import Any, Callable, NoReturn

import tensorflow as tf

from ipu_optim import sparing
from ipu_optim._compat import keras as keras_compat
from ipu_optim.backend import api, install
from ipu_optim.benchmarking import feeds, poplar, timing
from ipu_optim.benchmarking.capture import Capture, Pipeline
from ipu_optim.benchmarking.results import Result
from ipu_optim.errors import ConfigError

_NO_TRAINING = "The program ended without training. It must run pipeline() with an optimizer_function, or Keras's fit."
_NOT_ON_IPUS = "The model was made outside the scope of an IPUStrategy, so it would train on the host. Make it inside."
_ENDLESS_EPOCHS, _KERAS_BATCH_SIZE = 10**7, 32


def measure(
    program: Callable[[], Any],
    finish: Callable[[Result], NoReturn],
    *,
    seconds: float,
    older_than: float | None = None,
    cache: str | None = None,
    compile_only: bool = False,
    ipu_version: str | None = None,
) -> NoReturn:
    """Run a program up to its first training, repeat that until it is timed, and `finish` from inside the program."""
    install()
    meter = _Meter(finish, seconds, poplar.Cache(Path(cache)) if cache else None, compile_only, ipu_version)
    with sparing.files_spared(older_than, cache), meter.capture.watching():
        try:
            program()
        except SystemExit as stop:
            if stop.code:
                raise
    raise ConfigError(_NO_TRAINING)


class _Meter:
    def __init__(
        self,
        finish: Callable[[Result], NoReturn],
        seconds: float,
        cache: poplar.Cache | None,
        compile_only: bool,
        ipu_version: str | None,
    ) -> None:
        self.capture = Capture(self)
        self._finish, self._seconds, self._cache = finish, seconds, cache
        self._compile_only, self._ipu_version = compile_only, ipu_version
        self._started = time.time()
        self._result = Result()

    def configure(self, config: Any) -> None:
        if self._compile_only and not isinstance(config, api().config.IPUConfig):
            raise ConfigError("--compile-only changes the program's IPUConfig, and this program has none. Use one.")
        if self._compile_only:
            poplar.compile_only(config, self._ipu_version)

    def take_run(self, run: Callable[[], Any], pipeline: Pipeline, session: tf.compat.v1.Session | None) -> NoReturn:
        read = feeds.reader_of(pipeline.outfeed, session)
        self._begin(pipeline.batch_size, pipeline.dataset, session)
        while True:
            run()
            self._end_run(pipeline.micro_batches, read())

    def take_fit(self, fit: Callable[..., Any], model: Any, arguments: dict[str, Any]) -> NoReturn:
        """Fit without end, with no validation and none of the program's callbacks."""
        if not hasattr(model, "set_asynchronous_callbacks"):
            raise ConfigError(_NOT_ON_IPUS)
        model.set_asynchronous_callbacks(False)
        count = keras_compat.accumulation_steps(model)
        updates, rest = divmod(keras_compat.steps_per_execution(model), count)
        if not rest:
            updates = self.capture.shortened("An execution", updates, count, divides=True)
            keras_compat.set_steps_per_execution(model, updates * count)

        dataset = arguments.get("x") if hasattr(arguments.get("x"), "element_spec") else None
        if dataset is None:
            batch_size = arguments.get("batch_size") or _keras_batch_size(arguments)
        else:
            batch_size = feeds.batch_size_of(dataset.element_spec)
            steps = arguments.get("steps_per_epoch") or int(dataset.cardinality())
            if steps > 0:  # Else Keras refuses it.
                arguments.update(x=feeds.read_ahead(dataset.repeat()), steps_per_epoch=steps)
        first_steps: list[int] = []
        timer = tf.keras.callbacks.Callback()
        timer.on_train_batch_begin = lambda step, logs=None: first_steps.append(step)
        timer.on_train_batch_end = lambda step, logs=None: self._end_run(
            step + 1 - first_steps.pop(), (logs or {}).get("loss")
        )
        no_validation = {"validation_data": None, "validation_freq": _ENDLESS_EPOCHS + 1}
        self._begin(batch_size, dataset, None)
        fit(**{**arguments, **no_validation, "epochs": _ENDLESS_EPOCHS, "callbacks": [timer], "verbose": 0})
        raise ConfigError("fit has ended before it could be timed. Give it data that can be read more than once.")

    def _begin(self, batch_size: int, dataset: tf.data.Dataset | None, session: Any) -> None:
        self._result.batch_size = self._batch_size = batch_size
        self._dataset, self._session = dataset, session
        self._tracing_seconds = self.capture.tracing_seconds
        self._profiles = self._cache.profiles() if self._cache else set()
        self._watch, self._began = timing.Stopwatch(self._seconds), time.perf_counter()

    def _end_run(self, micro_batches: int, outputs: Any) -> None:
        result = self._result
        result.runs += 1
        result.micro_batches_per_run = micro_batches
        if self._compile_only:
            self._end(time.perf_counter() - self._began)
        is_finite = feeds.are_finite(outputs)
        if is_finite is not None and result.loss_is_finite is not False:
            result.loss_is_finite = is_finite
        pace = self._watch.lap()
        if pace:
            rate = micro_batches * self.capture.replicas() / pace.seconds
            examples = rate * self._batch_size
            result.examples_per_second, result.spread = examples, timing.spread(pace.blocks)
            result.samples = [examples * pace.seconds / seconds for seconds in pace.blocks]
            alone = self._dataset is not None and feeds.elements_per_second(self._dataset, self._session, rate)
            result.input_examples_per_second = alone * self._batch_size if alone else None
            self._end(max(pace.first_seconds - pace.seconds, 0))

    def _end(self, compiling_seconds: float) -> NoReturn:
        result, capture = self._result, self.capture
        result.compile_seconds = self._tracing_seconds + compiling_seconds
        result.ipus, result.replicas, result.notes = capture.ipus(), capture.replicas(), capture.notes
        if self._cache:
            result.fits, new_profiles = True, self._cache.profiles() - self._profiles
            result.notes += [] if new_profiles else ["The executable came from the cache, so nothing was compiled."]
            try:
                result.tile_bytes = self._cache.tile_bytes(new_profiles, self._started)
            except Exception as error:  # The time is worth having without it.
                result.notes.append(f"The memory report could not be read: {error}.")
        self._finish(result)


def _keras_batch_size(arguments: dict[str, Any]) -> int:
    """What Keras chooses for arrays, when it is given none."""
    steps, first = arguments.get("steps_per_epoch"), tf.nest.flatten(arguments.get("x"))[0]
    if not steps or not hasattr(first, "shape"):
        return _KERAS_BATCH_SIZE
    return math.ceil(math.floor(first.shape[0] * (1 - (arguments.get("validation_split") or 0))) / steps)
