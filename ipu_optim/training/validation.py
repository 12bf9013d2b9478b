"""Scoring the model, and keeping the scores of a run's checkpoints comparable with those to come."""

from __future__ import annotations

import math
from typing import Mapping

import numpy as np

from ipu_optim import _compat
from ipu_optim.replicas.workers import Workers
from ipu_optim.training.assembly import Assembly
from ipu_optim.training.cluster.agreement import as_the_chief_has, gathered, together
from ipu_optim.training.errors import TrainingError
from ipu_optim.training.scores import Means
from ipu_optim.training.storage.checkpoints import Checkpoint, Checkpoints, Scores


def validate(parts: Assembly, workers: Workers) -> dict[str, float]:
    """Score the model's variables as they are now, with the statistics that would be saved."""
    assert parts.validation
    with as_the_chief_has(workers, parts.state.statistics):
        outputs = parts.validation.run()
    return scores_of(outputs, parts, workers)


def scores_of(outputs: Mapping[str, np.ndarray], parts: Assembly, workers: Workers) -> dict[str, float]:
    means = Means(parts.task.scores)
    means.add(outputs, shares=parts.data.validation_shares())
    return means.result(workers)


def first_nonfinite(parts: Assembly, scores: Scores) -> str | None:
    """Name a score that the run goes by, if it is not finite."""
    return next((name for name in ("loss", parts.options.score) if not math.isfinite(scores[name])), None)


def rescore(parts: Assembly, workers: Workers, checkpoints: Checkpoints, saved: Checkpoint | None) -> bool:
    """Score the kept checkpoints again if the validation has changed. Returns to the chief whether it has.

    A change may be in the options, the data's files or the task's code. So the test is whether the newest scored
    checkpoint still gets its scores. Only the chief has `saved`, which the run has just restored.
    """
    known = checkpoints.scores() if saved else {}
    if saved and saved.record.step >= parts.plan.total:  # A finished run returns the scores of its last step.
        known = {saved.path.name: {}, **known}
    names, found = list(known), {}
    restored = _compat.read_values(parts.state.weights)
    for position in range(gathered(workers, [len(names)])[0, 0]):
        with together(workers):
            checkpoint = checkpoints.read(names[position]) if saved else None
            is_loaded = checkpoint is not None and parts.state.load_scored_weights(checkpoint)
        if not gathered(workers, [is_loaded])[0, 0]:
            continue
        workers.broadcast(parts.state.weights)
        scores = validate(parts, workers)
        bad = first_nonfinite(parts, scores)
        if bad:
            raise TrainingError(
                f"The validation {bad} of a checkpoint is not finite any more. The checkpoints are untouched. "
                "Check what has changed in the validation data."
            )
        if saved:
            found[names[position]] = scores
        is_unchanged = len(found) == 1 and _agree(scores, known[names[position]])
        if gathered(workers, [is_unchanged])[0, 0]:
            break
    _compat.load_values(parts.state.weights, restored)

    changed = not all(_agree(scores, known[name]) for name, scores in found.items())
    with together(workers):
        if changed:
            checkpoints.revise({name: found.get(name, {}) for name in known})
        if saved and parts.newbob:
            _rebase_newbob(parts, checkpoints.scores_known_to(saved), found, saved)
    return changed


def _rebase_newbob(parts: Assembly, before: Mapping[str, Scores], now: Mapping[str, Scores], saved: Checkpoint) -> None:
    """Newbob must not take a change of the validation for one of the model. Its scores are lower when better."""
    assert parts.newbob
    record, options = saved.record, parts.options
    name = next((name for name in now if record.score in before.get(name, ())), None)
    if name:
        old = before[name][record.score] * (-1 if record.maximize else 1)
        new = now[name][options.score] * (-1 if options.maximize else 1)
        if not _is_close(old, new):
            parts.newbob.rebase(old, new)


def _agree(first: Scores, second: Scores) -> bool:
    return first.keys() == second.keys() and all(_is_close(first[name], second[name]) for name in first)


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-6) or (math.isnan(first) and math.isnan(second))
