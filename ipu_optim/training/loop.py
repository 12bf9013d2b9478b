"""The training loop."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, NamedTuple

import numpy as np
import tensorflow as tf

from ipu_optim import sparing
from ipu_optim.config.translation import Translation
from ipu_optim.errors import ConfigError
from ipu_optim.replicas.workers import Workers, connect
from ipu_optim.state.variables import Writer
from ipu_optim.step.state import state_of
from ipu_optim.training import notices, reporting, validation
from ipu_optim.training import settings as configs
from ipu_optim.training.assembly import Assembly
from ipu_optim.training.cluster.agreement import gathered, together
from ipu_optim.training.epochs import Clock
from ipu_optim.training.errors import Interrupted, TrainingError, without_tensorflows_trace
from ipu_optim.training.guard import Guard
from ipu_optim.training.scores import Means
from ipu_optim.training.signals import StopRequest
from ipu_optim.training.storage import warm_start
from ipu_optim.training.storage.checkpoints import Checkpoint, Checkpoints, Record, step_of
from ipu_optim.training.storage.files import locked
from ipu_optim.training.storage.state import check_nothing_is_dropped, resume

OnValidation = Callable[[int, Mapping[str, float]], Any]


class Result(NamedTuple):
    """How a run ended. Only the chief reads checkpoints, so for other workers there is no best one."""

    step: int
    weights: Mapping[str, np.ndarray]
    """The model that `scores` are of. If the optimizer keeps an average of the weights, that is it."""
    scores: Mapping[str, float]
    """Those of the validation at the last step."""
    best_step: int | None
    best_score: float | None


def train(
    config: configs.Source = None,
    *,
    run_dir: str | os.PathLike[str],
    steps: int | None = None,
    settings: Iterable[str] = (),
    ignore: Iterable[str] = (),
    on_validation: OnValidation | None = None,
    quiet: bool = False,
    timeout: float = 300.0,
) -> Result:
    """Train a task, or go on from the newest checkpoint in `run_dir`. `ipu-optim train` calls this.

    It configures the IPU system, and seeds the random numbers of Python, NumPy and TensorFlow.

    Args:
        config: A file or a mapping: an optimizer's options, with the sections `task` and `trainer`.
        run_dir: The folder for checkpoints and logs.
        steps: The step to end at, in place of `train_steps` or `epochs`.
        settings: Changes to the config, such as `"task.width=64"`.
        ignore: Keys to read the config without, as in `from_config`.
        on_validation: Is called with the step and the scores. If it returns True, the run saves and ends.
        quiet: Print nothing.
        timeout: With several workers, how many seconds to wait for the others.

    Raises:
        ConfigError: For a bad option.
        TrainingError: If the folder is in use, a checkpoint does not fit, the loss or a variable is not finite,
            or training has stalled.
        Interrupted: After Ctrl-C or SIGTERM, once the run is saved. It is a `KeyboardInterrupt`.

    Example:
        config = {"optimizer": "adam", "learning_rate": 0.003, "task": {"name": "text", "width": 16}}
        result = ipu_optim.training.train(config, run_dir="runs/first", steps=2, quiet=True)
        assert result.step == 2
    """
    if not tf.executing_eagerly():
        raise TrainingError("train() builds its own programs. Call it in eager mode, outside any graph or function.")
    loaded, translation = configs.load(config, settings, steps, ignore=ignore)
    with without_tensorflows_trace(), contextlib.ExitStack() as stack, connect(timeout) as workers:
        folder = Path(sparing.folder_for(run_dir))
        run = _Run(folder, workers, reporting.Display(quiet or not workers.is_chief), on_validation)
        with configs.blaming(config):
            run.start(loaded, translation, stack)
        return run.finish(stack.enter_context(StopRequest()))


class _Run:
    """All workers take the same decisions at the same steps. Only the chief reads or writes the folder."""

    def __init__(self, folder: Path, workers: Workers, display: reporting.Display, hook: OnValidation | None) -> None:
        self._folder, self._workers, self._display, self._hook = folder, workers, display, hook
        self._checkpoints = Checkpoints(folder)
        self._logs: reporting.Logs | None = None
        self._scores: Mapping[str, float] = {}
        self._has_run = False

    def start(self, config: Mapping[str, Any], translation: Translation, stack: contextlib.ExitStack) -> None:
        workers, saved = self._workers, None
        self._config = configs.flattened({key: value for key, value in config.items() if key != "tune"})
        with together(workers):
            configs.trainer_options(config)  # A mistake in it should leave no folder behind.
            if workers.is_chief:
                stack.enter_context(locked(self._folder))
                saved = self._checkpoints.resume()
        self._step, self._position = map(int, gathered(workers, saved.record[:2] if saved else (0, 0))[0])
        clock = Clock(*map(int, gathered(workers, Clock.of(saved.record) if saved else Clock(0, 0, 0, 0))[0]))
        with together(workers):
            start = self._step, self._position, clock if self._step else None
            parts = self._parts = Assembly(config, translation, workers, *start)
            self._guard = Guard(parts, workers, self._step)
            fresh = self._load(saved)
        # Only the chief has read the state, but all must make the same variables for it.
        store, weights = state_of(parts.function).store(), list(parts.model.variables.values())
        description = gathered(workers, store.describe_restore(weights))[0]
        if not workers.is_chief:
            store.imitate_restore(weights, [int(number) for number in description])
        with together(workers):
            parts.trace()
            stack.callback(parts.close)
            if self._hook and not parts.validation:
                raise ConfigError("Tuning and on_validation need scores, but the task has no validation data.")
            notices.introduce(self._display, parts, workers.count)
            notices.check_random_ops(parts, self._step)
            if saved:
                check_nothing_is_dropped(saved, parts.function)
                fresh = [name for name in fresh if state_of(parts.function).slots(parts.model.variables[name])]
                notices.resuming(self._display, parts, saved, self._config, fresh)
            if workers.is_chief:
                self._logs = stack.enter_context(contextlib.closing(reporting.Logs(self._folder, self._step)))
        shape = parts.plan.total, parts.loop, parts.examples_per_step, parts.data.num_examples, parts.options.seed
        intervals = parts.options.summary_interval, parts.options.checkpoint_interval, parts.plan.validation or 0
        if np.ptp(gathered(workers, [*shape, *intervals, parts.data.validation_batches]), axis=0).any():
            raise TrainingError("The workers differ in their trainer options or their data. Give all the same.")
        workers.broadcast(parts.state.numbers())
        if self._step and parts.validation:
            self._take_over_scores(saved)
        with together(workers):
            self._write_history()

    def _take_over_scores(self, saved: Checkpoint | None) -> None:
        parts, workers = self._parts, self._workers
        if validation.rescore(parts, workers, self._checkpoints, saved):
            self._display.say("The checkpoints had no scores of this validation, and have been scored again.")
        if self._step >= parts.plan.total:  # No validation follows.
            own = self._checkpoints.scores()[saved.path.name] if saved else dict.fromkeys(parts.task.scores, 0.0)
            shared = workers.mean(np.array([own[name] for name in parts.task.scores])) * workers.count
            self._scores = dict(zip(parts.task.scores, shared.tolist()))

    def _load(self, saved: Checkpoint | None) -> list[str]:
        """Load the run's newest checkpoint, or else the initial one. Returns the weights that resume without state."""
        parts, options = self._parts, self._parts.options
        if saved:
            return resume(saved, parts.model.variables, parts.function, parts.newbob)
        if self._workers.is_chief and options.initial_checkpoint:
            optimizer = state_of(parts.function) if options.keep_moments else None
            warm_start.load(options.initial_checkpoint, parts.model.variables, optimizer, Writer())
        return []

    def finish(self, request: StopRequest) -> Result:
        parts, total = self._parts, self._parts.plan.total
        summary, stop = Means(parts.task.scores), False
        if self._step >= total:
            self._guard.check_has_trained(self._step)
        with self._display.running(self._step, total):
            while self._step < total and not stop:
                number = self._run_loop(summary, request)
                step, ending = self._step, self._step == total or bool(number)
                if ending or step % parts.options.summary_interval == 0:
                    self._report("train", self._training_values(summary, self._workers))
                    summary = Means(parts.task.scores)
                best = False
                scheduled = parts.plan.validates_at(step)
                if parts.validation and (scheduled or step == total):
                    best, stop = self._validate(scheduled)
                if stop or step == total:
                    self._guard.check_has_trained(step)
                if ending or best or stop or step % parts.options.checkpoint_interval == 0:
                    self._save()
                if number:
                    name = signal.Signals(number).name
                    raise Interrupted(f"{name}: saved step {step}. Run the same command to go on.", number)
        return self._result()

    def _run_loop(self, summary: Means, request: StopRequest) -> int:
        """Run the device's loop once. Returns the signal that any worker has received, or 0."""
        parts = self._parts
        started = time.perf_counter()
        outputs = self._guard.run_loop(self._step, self._position)
        latest = Means(parts.task.scores)
        seconds = time.perf_counter() - started if self._has_run else None  # The first run also compiles.
        self._has_run = True
        for means in summary, latest:
            means.add(outputs, seconds)
        self._step += parts.loop
        self._position += parts.loop * parts.examples_per_step
        self._scores = {}
        if self._display.is_live:
            self._display.advance(self._step, self._training_values(latest))
        return int(gathered(self._workers, [request.signal]).max())

    def _training_values(self, means: Means, workers: Workers | None = None) -> dict[str, float]:
        parts = self._parts
        return {
            **means.result(workers),
            **{name: variable.numpy().item() for name, variable in parts.function.metrics.items()},
            "epoch": self._position / parts.data.num_examples,
            "examples_per_second": means.runs_per_second * parts.loop * parts.examples_per_step,
        }

    def _validate(self, scheduled: bool) -> tuple[bool, bool]:
        """Return whether the score is the best so far, and whether the hook has asked to stop."""
        parts, options = self._parts, self._parts.options
        with parts.scored_weights():
            scores = self._scores = validation.validate(parts, self._workers)
        self._report("validation", scores)
        bad = validation.first_nonfinite(parts, scores)
        if bad:
            self._guard.fail(f"The validation {bad} is not finite at step {self._step}")
        score, sign = scores[options.score], -1 if options.maximize else 1
        # A score that only the run's end brought about would set a longer run apart from an unbroken one.
        if parts.newbob and scheduled:
            parts.newbob.update(sign * score)
            self._workers.broadcast([parts.newbob.learning_rate])
        with together(self._workers):
            self._write_history()
            best_score = self._best()[1]
            stop = bool(self._hook and self._hook(self._step, scores))
        flags = gathered(self._workers, [best_score is None or sign * score < sign * best_score, stop])
        return bool(flags[0, 0]), bool(flags[:, 1].any())

    def _save(self) -> None:
        parts, options = self._parts, self._parts.options
        self._guard.check_can_save(self._step)
        progress = self._step, self._position, parts.data.num_examples
        record = Record(*progress, parts.state.optimizer, self._config, self._scores, options.score, options.maximize)
        record = record._replace(
            clock=parts.clock._asdict(),
            averaged=parts.averages,
            weights=list(parts.model.variables),
            algorithms=parts.state.algorithms,
        )
        with together(self._workers):
            if self._workers.is_chief:
                self._checkpoints.save(record, parts.state.to_save(), options.max_to_keep)
        self._guard.saved_step = self._step

    def _report(self, kind: str, values: Mapping[str, float]) -> None:
        self._display.summary(kind, self._step, values)
        with together(self._workers):
            if self._logs:
                self._logs.write(kind, self._step, values)

    def _write_history(self) -> None:
        if self._parts.newbob and self._workers.is_chief:
            reporting.write_history(self._folder, self._parts.newbob.history())

    def _best(self) -> tuple[int | None, float | None]:
        options, ranks = self._parts.options, self._workers.is_chief and self._parts.validation
        ranked = self._checkpoints.ranked(options.score, options.maximize) if ranks else []
        return (step_of(ranked[0][0]), ranked[0][1]) if ranked else (None, None)

    def _result(self) -> Result:
        best_step, best_score = self._best()
        if best_step is not None:
            self._display.say(f"The best {self._parts.options.score} is {best_score:.5g}, at step {best_step}.")
        self._workers.broadcast(self._parts.state.statistics)
        with self._parts.scored_weights():
            weights = {name: variable.numpy() for name, variable in self._parts.model.variables.items()}
        return Result(self._step, weights, self._scores, best_step, best_score)
