"""Scoring stored weights on a task's validation data, with no training."""

from __future__ import annotations

import contextlib
import os
import warnings
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim.errors import ConfigError, ConfigWarning
from ipu_optim.replicas.workers import connect
from ipu_optim.state.variables import Writer
from ipu_optim.training import settings as configs
from ipu_optim.training import validation
from ipu_optim.training.assembly import Assembly
from ipu_optim.training.cluster.agreement import together
from ipu_optim.training.errors import TrainingError, without_tensorflows_trace
from ipu_optim.training.storage import exporting, state
from ipu_optim.training.storage.checkpoints import Checkpoints

_CHOOSING_THE_DATA = ("trainer.seed", "trainer.validation_steps")


def evaluate(
    config: configs.Source = None,
    *,
    run_dir: str | os.PathLike[str] | None = None,
    best: bool = False,
    weights: str | os.PathLike[str] | None = None,
    settings: Iterable[str] = (),
    ignore: Iterable[str] = (),
) -> dict[str, float]:
    """Return the scores that stored weights get on a task's validation data. `ipu-optim evaluate` calls this.

    It writes nothing, so a run may go on meanwhile. Of a run that keeps an average of its weights, it scores that.

    Args:
        config: The config that `train` takes.
        run_dir: A run's folder, whose newest checkpoint is scored.
        best: Score that run's best checkpoint instead.
        weights: In place of a run, a `.safetensors` or `.npz` file that `ipu-optim export` wrote.
        settings: Changes to the config, such as `"task.path=test.txt"`.
        ignore: Keys to read the config without, as in `from_config`.

    Raises:
        ConfigError: For a bad option, or a task with no validation data.
        TrainingError: If there is no such checkpoint, or it is not of this model.

    Example:
        config = {"optimizer": "adam", "learning_rate": 0.003, "task": {"name": "text", "width": 16}}
        trained = ipu_optim.training.train(config, run_dir="runs/scored", steps=2, quiet=True)
        scores = ipu_optim.training.evaluate(config, run_dir="runs/scored")
        assert abs(scores["loss"] - trained.scores["loss"]) < 1e-5
    """
    if not tf.executing_eagerly():
        raise TrainingError("evaluate() builds its own program. Call it in eager mode, outside any graph or function.")
    if (run_dir is None) == (weights is None) or (best and run_dir is None):
        raise ConfigError("Give either a run's folder, perhaps with best, or a file of weights.")
    loaded, translation = configs.load(config, settings, ignore=ignore)
    with without_tensorflows_trace(), configs.blaming(config), connect() as workers:
        with together(workers):
            source = Path(run_dir if weights is None else weights)  # type: ignore[arg-type]
            stored, order = (exporting.read(source), ()) if weights else _of_run(source, best, config is None, loaded)
            parts = Assembly(loaded, translation, workers, 0, 0, None)
            if parts.task.validation is None:
                raise ConfigError("The task has no validation data to score on. Give Task some as `validation`.")
            Writer().write(state.assignments(source, stored, order, parts.model.variables, takes_all=True))
        with contextlib.closing(parts.validation_program()) as program:
            return validation.scores_of(program.run(), parts, workers)


def _of_run(
    folder: Path, best: bool, is_default: bool, config: Mapping[str, Any]
) -> tuple[dict[str, np.ndarray], Sequence[str]]:
    checkpoint = Checkpoints(folder).chosen(best)
    before, now = (
        {key: value for key, value in flat.items() if key.startswith("task.") or key in _CHOOSING_THE_DATA}
        for flat in (checkpoint.record.config, configs.flattened(config))
    )
    if is_default and before["task.name"] != now["task.name"]:
        raise ConfigError(f"{folder} is a run of the task {before['task.name']}. Give its config too.")
    if configs.differences(before, now):
        message = f"The task is not the one that was trained: {configs.differences(before, now)}."
        warnings.warn(message, ConfigWarning, stacklevel=3)
    slot = state.scored_slot(checkpoint.record, checkpoint.tensors)
    return state.weights_in(checkpoint, slot), checkpoint.record.weights
