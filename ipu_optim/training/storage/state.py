"""A run's variables, under the names that checkpoints store them by: the model, the optimizer and Newbob."""

from __future__ import annotations

import re
from typing import Any, Collection, Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim.errors import does_not_fit
from ipu_optim.factory import OptimizerFunction
from ipu_optim.state import names
from ipu_optim.state.formats import trainer
from ipu_optim.state.formats.trainer import SCALARS, SLOTS, WEIGHTS
from ipu_optim.state.plan import Policy
from ipu_optim.state.snapshot import Key, Value
from ipu_optim.state.variables import Writer
from ipu_optim.step import moving_average, variables
from ipu_optim.step.state import state_of
from ipu_optim.training.errors import TrainingError
from ipu_optim.training.newbob import Newbob
from ipu_optim.training.storage.checkpoints import Checkpoint, Record
from ipu_optim.training.storage.names import stored_names

_REPORTS = tuple(SCALARS + name for name in names.REPORTS)
"""The names that start so only tell of the last step. If that was skipped, they may well not be finite."""
_KERAS_SEED = re.compile(r"(.*/)?seed_generator_state(_\d+)?")
"""Earlier releases stored the counters of Keras 3's random layers, which now follow the stage's seed."""
_NEW_FOLDER = "Undo the change, or use a new run folder, where trainer.initial_checkpoint can take over the weights."


class State:
    def __init__(self, weights: Mapping[str, tf.Variable], function: OptimizerFunction, newbob: Newbob | None) -> None:
        self.optimizer, self.algorithms = function.to_config()["optimizer"], state_of(function).spec.label
        self._named = weights
        self.weights = [weight for weight in weights.values() if weight.dtype != tf.string]
        """All of the model's variables that hold numbers."""
        self.variables = {WEIGHTS + name: weight for name, weight in weights.items()}
        self._trained = [key for key, weight in self.variables.items() if weight.trainable and weight.dtype.is_floating]
        state = state_of(function)
        self.variables.update(trainer.entries(state.scalars, {name: state.slots(w) for name, w in weights.items()}))
        self._trained += [key for key in self.variables if key.startswith(SLOTS)]
        if newbob:
            self.variables.update({"newbob/learning_rate": newbob.learning_rate, "newbob/state": newbob.state})
        untrained = {WEIGHTS + name: w for name, w in weights.items() if WEIGHTS + name not in self._trained}
        self.statistics = [variable for variable in untrained.values() if variable.dtype != tf.string]
        """What the stages may write, such as batch norm's moving mean. Each worker then has its own values."""
        others = [
            *untrained,
            *(key for key in self.variables if key.startswith(SCALARS) and not key.startswith(_REPORTS)),
        ]
        self._watched = [key for key in others if _is_finite(self.variables[key])]  # A mask may start with -inf.

    def numbers(self) -> list[tf.Variable]:
        """Return what all workers must have in common. Newbob's history is the chief's affair."""
        return [variable for variable in self.variables.values() if variable.dtype != tf.string]

    def first_nonfinite(self) -> str | None:
        """Name a trained weight, or a piece of its optimizer state, that holds a NaN or an infinity."""
        return next((key for key in self._trained if not _is_finite(self.variables[key])), None)

    def nonfinite_statistics(self) -> list[str]:
        """Name the untrained variables, and the optimizer's scalars, that have become non-finite."""
        return [key for key in self._watched if not _is_finite(self.variables[key])]

    def to_save(self) -> dict[str, Any]:
        spoilt = [key for key, value in self.variables.items() if key.startswith(_REPORTS) and not _is_finite(value)]
        return {**self.variables, **dict.fromkeys(spoilt, np.float32(0))}

    def load_scored_weights(self, checkpoint: Checkpoint) -> bool:
        """Give `weights` the values that a checkpoint's validation saw. Returns False if they do not fit."""
        scored = weights_in(checkpoint, scored_slot(checkpoint.record, checkpoint.tensors))
        stored = {
            name: scored.get(old) for name, old in names_in(checkpoint.tensors, checkpoint.record, self._named).items()
        }
        weights = {name: weight for name, weight in self._named.items() if weight.dtype != tf.string}
        if any(misfit(name, stored.get(name), weight) for name, weight in weights.items()):
            return False
        for name, weight in weights.items():
            weight.assign(stored[name])
        return True


def resume(
    checkpoint: Checkpoint, weights: Mapping[str, tf.Variable], function: OptimizerFunction, newbob: Newbob | None
) -> list[str]:
    """Load all of a checkpoint, or, if it does not fit, nothing. Returns the weights that have no optimizer state."""
    state, record, tensors = state_of(function), checkpoint.record, checkpoint.tensors
    stored_as, values = names_in(tensors, record, weights), trainer.under(WEIGHTS, tensors)
    unknown = [name for name in values if name not in stored_as.values() and not _is_obsolete(name, weights)]
    misfits = {name: misfit(WEIGHTS + name, values.get(stored_as[name]), weights[name]) for name in weights}
    # An older record names only the algorithm outside any group.
    algorithms = record.algorithms or "+".join([record.optimizer, *state.spec.label.split("+")[1:]])
    fitting: dict[Key, tf.Variable] = {
        stored_as[name]: weight
        for name, weight in weights.items()
        if variables.is_supported(weight) and not misfits[name]
    }
    plan = state.plan(trainer.read(tensors, algorithms), fitting, Policy.RESUME)
    problems = [*plan.problems, *filter(None, misfits.values())]
    problems += [f"{WEIGHTS}{name} is only in the checkpoint" for name in unknown]
    if problems:
        raise refusal(checkpoint.path, problems, _NEW_FOLDER)
    Writer().write([(weight, values[stored_as[name]]) for name, weight in weights.items()])
    state.store().apply(plan, fitting, Writer())
    if newbob and "newbob/state" in tensors:
        newbob.state.assign(tensors["newbob/state"])
        newbob.resume(started_at=record.config.get("learning_rate"))
    return [name for name in weights if stored_as[name] in plan.fresh]


def check_nothing_is_dropped(checkpoint: Checkpoint, function: OptimizerFunction) -> None:
    """Once the update is built, refuse the state of weights that do not train now. The next save would lose it."""
    store = state_of(function).store()
    left = [variables.name_of(weight) for weight in store.waiting_weights()]
    left += store.waiting_names()
    if left:
        problems = [f"it has optimizer state for {name}, which does not train now" for name in left]
        raise refusal(checkpoint.path, problems, _NEW_FOLDER)


def assignments(
    source: object,
    stored: Mapping[str, np.ndarray],
    order: Sequence[str],
    weights: Mapping[str, tf.Variable],
    *,
    takes_all: bool = False,
) -> list[tuple[tf.Variable, np.ndarray]]:
    """Pair each weight with its value among those of a run. If it `takes_all`, none of them may be left over."""
    known = {name for name in stored if not _is_obsolete(name, weights)}
    stored_as = stored_names(weights, known, order)
    problems = [problem for name in weights if (problem := misfit(name, stored.get(stored_as[name]), weights[name]))]
    problems += [f"{name} is only in the checkpoint" for name in sorted(known - set(stored_as.values())) if takes_all]
    if problems and all(f"{WEIGHTS}{name}" in stored for name in weights):
        raise TrainingError(f"{source} holds a run's whole state. Export it without --all, or give the run's folder.")
    if problems:
        raise refusal(source, problems, "Give the task the options that it was trained with.")
    return [(weight, stored[stored_as[name]]) for name, weight in weights.items()]


def names_in(keys: Iterable[str], record: Record, weights: Mapping[str, tf.Variable]) -> dict[str, str]:
    """Return the name that a run's checkpoint, which has these keys, stores each of the weights by."""
    stored = {key[len(WEIGHTS) :] for key in keys if key.startswith(WEIGHTS)}
    return stored_names(weights, {name for name in stored if not _is_obsolete(name, weights)}, record.weights)


def _is_obsolete(name: str, weights: Collection[str]) -> bool:
    return name not in weights and bool(_KERAS_SEED.fullmatch(name))


def _is_finite(variable: tf.Variable) -> bool:
    if not variable.dtype.is_floating:
        return True
    value = variable.numpy()
    return bool(np.isfinite(value.astype(np.float32) if variable.dtype == tf.bfloat16 else value).all())


def scored_slot(record: Record, keys: Iterable[str]) -> str | None:
    """Name the slot from which validations took the weights' averages, if they did."""
    # The records of version 0.1 tell only by their config. A user's optimizer may have a slot of the same name.
    if not (record.averaged or any(key.startswith("moving_average") and value for key, value in record.config.items())):
        return None
    stored = {key.rpartition("/")[2] for key in keys if key.startswith(SLOTS)}
    return names.AVERAGE if names.AVERAGE in stored else names.AVERAGE_OFFSET


def weights_in(checkpoint: Checkpoint, slot: str | None) -> dict[str, np.ndarray]:
    """Return the weights by their names. One that has this slot is replaced by the average which that stands for."""
    weights = trainer.under(WEIGHTS, checkpoint.tensors)
    for name, value in weights.items():
        if slot and f"{SLOTS}{name}/{slot}" in checkpoint.tensors:
            weights[name] = moving_average.as_weight(checkpoint.tensors[f"{SLOTS}{name}/{slot}"], value, slot)
    return weights


def misfit(name: str, stored: Value | None, variable: tf.Variable) -> str | None:
    """Say how a stored value differs from the variable that should take it, if it does."""
    if stored is None:
        return f"{name} is not in the checkpoint"
    was, now = (f"{tf.as_dtype(x.dtype).base_dtype.name} {list(x.shape)}" for x in (stored, variable))
    return f"{name} was {was}, and is now {now}" if was != now else None


def refusal(path: object, problems: Sequence[str], fix: str) -> TrainingError:
    return TrainingError(does_not_fit(f"The checkpoint {path}", problems, fix))
