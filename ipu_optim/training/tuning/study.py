"""Running the trials of a study, and keeping its best config."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import shutil
import sys
import warnings
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping

from ipu_optim import passwords, schema
from ipu_optim.config.formats import yaml_text
from ipu_optim.errors import ConfigError
from ipu_optim.training import settings as configs
from ipu_optim.training import task
from ipu_optim.training.errors import Interrupted, TrainingError, is_unwritable
from ipu_optim.training.reporting import Display
from ipu_optim.training.signals import StopRequest
from ipu_optim.training.storage.files import locked, make_folder, replace_text
from ipu_optim.training.tuning import Best, database, misplaced, search
from ipu_optim.training.tuning import trial as trials

# isort: split
import optuna  # After `database`, which says how to install it.
from optuna.trial import TrialState

_POPULATION = 8


def tune(
    config: configs.Source,
    *,
    run_dir: str | os.PathLike[str],
    settings: Iterable[str] = (),
    ignore: Iterable[str] = (),
    quiet: bool = False,
) -> Best:
    """Run trials until the study has as many as `tune.trials`, and write `best.yaml`. `ipu-optim tune` calls this.

    Each trial has a process of its own, so a script must call this under `if __name__ == "__main__":`.

    Args:
        config: A file or a mapping, as for `train`, with a section `tune`.
        run_dir: The folder for the trials, and for the study unless `tune.storage` names a database.
        settings: Changes to the config, such as `"tune.trials=50"`.
        ignore: Keys to read the config without, as in `from_config`.
        quiet: Print nothing.

    Raises:
        TrainingError: If no trial has succeeded, the disk is full, or the database fails.
        Interrupted: After Ctrl-C or SIGTERM. The next call goes on with the trial that was under way.
    """
    loaded, _ = configs.load(config, settings, ignore=ignore)
    with _without_optuna_chatter(), contextlib.ExitStack() as stack:
        with configs.blaming(config):
            study = _Study(loaded, Path(run_dir).absolute(), Display(quiet), stack)
        request = stack.enter_context(StopRequest())
        study.recover()
        while not request.signal and study.wants_more():
            study.run_trial(request)
            study.write_best()
        best = study.write_best()
        if request.signal:
            raise Interrupted("The study is saved. Run the same command to go on.", request.signal)
        return study.conclude(best)


class _Study:
    """Each trial has the attributes `folder` and `setup`, a digest of the config around its values.

    One that fails also has `error`. Optuna knows no cancelled state, so a cancelled one has failed with no error.
    """

    def __init__(self, config: Mapping[str, Any], folder: Path, display: Display, stack: contextlib.ExitStack) -> None:
        self._config, self._folder, self._display = config, folder, display
        self._options = options = search.tune_options(config)
        self._trainer = configs.trainer_options(config)
        make_folder(folder)
        file = folder / "study.db"
        found = None if options.storage else misplaced.fetch(file, options.study)
        if found:
            display.say(f"An earlier release kept this folder's study in {found}. It goes on in a copy, {file}.")
        self._study = _open(options, options.storage or file, self._trainer.maximize, stack)

        fixed = configs.flattened(search.with_values(config, dict.fromkeys(options.space, "searched")))
        fixed.update(configs.flattened({key: str(each.choices) for key, each in options.space.items() if each.choices}))
        self._setup = hashlib.sha256(json.dumps(fixed, sort_keys=True).encode()).hexdigest()[:16]
        changes = configs.differences(self._study.user_attrs.get("config", fixed), fixed)
        scored = self._trials(TrialState.COMPLETE, TrialState.PRUNED)
        if changes and scored:
            problem = f"its scores came from another config: {changes}. Undo that, or use a new folder or name."
            schema.refuse("tune.study", options.study, problem)
        if self._study.direction.name != ("MAXIMIZE" if self._trainer.maximize else "MINIMIZE"):
            schema.refuse("trainer.maximize", self._trainer.maximize, "the study has the other direction. Start anew.")
        self._study.set_user_attr("config", fixed)
        if not scored:  # Where nothing has worked yet, the fault was likely not in the values, and may be mended now.
            self._study.set_user_attr("forgiven", [trial.number for trial in self._trials(TrialState.FAIL)])

    def recover(self) -> None:
        """Queue again the trials whose process was killed. A living one holds the lock on its folder's claim."""
        for trial in self._trials(TrialState.RUNNING):
            claim = self._claim(trial.number)
            if claim.exists():
                with contextlib.suppress(TrainingError), locked(claim):
                    self._cancel(trial.number)

    def wants_more(self) -> bool:
        return len(self._counted()) < self._options.trials

    def run_trial(self, request: StopRequest) -> None:
        trial = self._study.ask()
        outdated = trial.user_attrs.get("setup", self._setup) != self._setup  # Queued for a config since changed.
        surplus = sum(each.number < trial.number for each in self._counted()) >= self._options.trials  # Beaten to it.
        if outdated or surplus:
            self._study.tell(trial, state=TrialState.FAIL)
            return
        try:
            self._run(trial, request)
        except OSError as error:  # No fault of the trial's values, and the next trial would fare no better.
            self._cancel(trial.number)
            shutil.rmtree(self._claim(trial.number), ignore_errors=True)
            if not is_unwritable(str(error)):
                raise
            fix = f"Make room for {self._folder}, and run the same command: no trial is lost."
            raise TrainingError(
                f"The study has stopped at trial {trial.number}. {str(error).rstrip('.')}. {fix}"
            ) from error

    def _run(self, trial: Any, request: StopRequest) -> None:
        with locked(self._claim(trial.number)):
            values = self._sample(trial)
            twin = next((t for t in self._counted() if t.state.is_finished() and t.params == trial.params), None)
            folder = (twin or trial).user_attrs.get("folder") or self._new_folder(trial.number)
            for key, value in {"setup": self._setup, "folder": folder}.items():
                trial.set_user_attr(key, value)
            if twin:
                if twin.state == TrialState.FAIL:
                    trial.set_user_attr("error", twin.user_attrs["error"])
                self._study.tell(trial, twin.value if twin.state == TrialState.COMPLETE else None, twin.state)
                result = f"the same as trial {twin.number}"
            else:
                result = self._train(trial, values, self._folder / folder, request)
            shutil.rmtree(self._claim(trial.number), ignore_errors=True)
        shown = passwords.hidden(values)
        described = "  ".join(f"{key} {f'{v:.4g}' if isinstance(v, float) else v}" for key, v in shown.items())
        self._display.say(f"trial {trial.number}  {described}: {result}")

    def write_best(self) -> Best | None:
        complete = self._trials(TrialState.COMPLETE)
        if not complete:
            return None
        trial = (max if self._trainer.maximize else min)(complete, key=lambda each: each.value)
        space = self._options.space
        values = {key: space[key].value_of(key, trial.params[key]) for key in space if key in trial.params}
        config = search.with_values(self._config, values)
        plain = schema.plain({**config, "task": {**config["task"], "name": _importable(config["task"]["name"])}})
        heading = f"# Trial {trial.number}: {self._trainer.score} {trial.value:.6g}\n"
        whole = json.loads(json.dumps(plain, default=str))
        text = yaml_text.dump(passwords.hidden(whole))
        if text != yaml_text.dump(whole):
            heading += f"# A password is written as {passwords.MASK}. Give that value again with --set.\n"
        replace_text(self._folder / "best.yaml", heading + text)
        return Best(trial.value, values, config, self._folder / trial.user_attrs["folder"])

    def conclude(self, best: Best | None) -> Best:
        if best is None:
            errors = [t.user_attrs["error"] for t in self._counted() if "error" in t.user_attrs]
            reason = f"The last one failed with: {errors[-1]}" if errors else "All were pruned, or still run."
            raise TrainingError(f"No trial has succeeded. {reason}")
        self._display.say(f"The best {self._trainer.score} is {best.score:.5g}: see {self._folder / 'best.yaml'}")
        return best

    def _sample(self, trial: Any) -> dict[str, Any]:
        # Seeded by the trial's number, so that neither a restart nor a second machine repeats earlier draws.
        self._study.sampler = _sampler(self._options, trial.number)
        try:
            return self._options.sample(trial)
        except ValueError as error:
            self._study.tell(trial, state=TrialState.FAIL)
            fix = "Undo that, or use a new folder or name."
            raise ConfigError(f"tune.space has changed in a way that the study cannot follow: {error} {fix}") from error

    def _new_folder(self, number: int) -> str:
        """A folder that an earlier study has left would be resumed, with its scores."""
        name = f"trials/{self._options.study}-{number:04d}"
        names = itertools.chain([name], (f"{name}.{suffix}" for suffix in itertools.count(2)))
        return next(each for each in names if not (self._folder / each).exists())

    def _train(self, trial: Any, values: Mapping[str, Any], folder: Path, request: StopRequest) -> str:
        pruned_at: list[int] = []

        def report(step: int, score: float) -> bool:
            trial.report(score, step)
            pruned_at.extend([step] if trial.should_prune() else [])
            return bool(pruned_at)

        folder.mkdir(parents=True, exist_ok=True)
        score, error = trials.run(search.with_values(self._config, values), folder, report, request)
        if error and is_unwritable(error):
            raise OSError(error)
        if error:
            trial.set_user_attr("error", error[:1000])
            self._study.tell(trial, state=TrialState.FAIL)
            return f"failed. {error}"
        if score is None:
            self._cancel(trial.number)
            return "cancelled"
        if pruned_at:
            self._study.tell(trial, state=TrialState.PRUNED)
            return f"pruned at step {pruned_at[0]}"
        self._study.tell(trial, score)
        return f"{self._trainer.score} {score:.5g}"

    def _cancel(self, number: int) -> None:
        """If the trial still runs, end it and queue its values again. It will resume from its checkpoint."""
        trial = next((each for each in self._trials(TrialState.RUNNING) if each.number == number), None)
        if trial is None:
            return
        queued = [each.user_attrs.get("folder") for each in self._trials(TrialState.WAITING)]
        if trial.user_attrs.get("folder") not in (None, *queued):
            values = {**trial.system_attrs.get("fixed_params", {}), **trial.params}  # It may not have drawn them yet.
            self._study.enqueue_trial(values, {key: trial.user_attrs[key] for key in ("setup", "folder")})
        self._study.tell(number, state=TrialState.FAIL)

    def _counted(self) -> list[Any]:
        """Return the trials that use up `tune.trials`."""
        started = self._trials(TrialState.RUNNING, TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL)
        forgiven = self._study.user_attrs.get("forgiven", ())
        own = [trial for trial in started if trial.number not in forgiven]
        return [trial for trial in own if trial.state != TrialState.FAIL or _is_at_fault(trial)]

    def _trials(self, *states: TrialState) -> list[Any]:
        return self._study.get_trials(deepcopy=False, states=states)

    def _claim(self, number: int) -> Path:
        return self._folder / ".claims" / f"{self._options.study}-{number}"


def _is_at_fault(failed: Any) -> bool:
    """Studies of version 0.1 also hold trials that failed for lack of room."""
    return "error" in failed.user_attrs and not is_unwritable(failed.user_attrs["error"])


def _open(options: search.TuneOptions, location: str | Path, maximize: bool, stack: contextlib.ExitStack) -> Any:
    pruner = {
        "median": optuna.pruners.MedianPruner,
        "halving": optuna.pruners.SuccessiveHalvingPruner,
        "none": optuna.pruners.NopPruner,
    }[options.pruner]()
    storage = stack.enter_context(database.opened(location))
    direction: Any = "maximize" if maximize else "minimize"
    return optuna.create_study(
        storage=storage, pruner=pruner, study_name=options.study, direction=direction, load_if_exists=True
    )


def _sampler(options: search.TuneOptions, number: int) -> Any:
    seed = (options.seed * 1_000_003 + number) % 2**32
    if options.sampler == "evolutionary":
        return optuna.samplers.NSGAIISampler(population_size=options.population or _POPULATION, seed=seed)
    return (optuna.samplers.TPESampler if options.sampler == "tpe" else optuna.samplers.RandomSampler)(seed=seed)


def _importable(name: Any) -> str:
    """Name a task that was given as a function, so that a file can hold it."""
    if not callable(name):
        return str(name)
    module = sys.modules[name.__module__]
    source = getattr(module, "__file__", module.__name__) if module.__name__ == "__main__" else module.__name__
    return str(task.anchor(f"{source}:{getattr(name, '__name__', 'task')}", [Path.cwd()]))


@contextlib.contextmanager
def _without_optuna_chatter() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
