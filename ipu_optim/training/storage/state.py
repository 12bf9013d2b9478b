"""A run's variables, under the names that checkpoints store them by.

weights/<variable>        the model
slots/<variable>/<slot>   the optimizer's state for that variable
optimizer/<name>          its counters, its loss scale, and scalars such as beta1_power
newbob/<name>             the rate, and the history behind it
"""

from __future__ import annotations

import re
from typing import Any, Collection, Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim.factory import OptimizerFunction
from ipu_optim.step import moving_average
from ipu_optim.step.state import is_late_in, state_of
from ipu_optim.step.store import PER_WEIGHT
from ipu_optim.step.variables import MASTER_SUFFIX, tensorflow_name_of
from ipu_optim.training.errors import TrainingError
from ipu_optim.training.newbob import Newbob
from ipu_optim.training.storage.checkpoints import Checkpoint, Record
from ipu_optim.training.storage.names import stored_names

WEIGHTS, SLOTS, SCALARS = "weights/", "slots/", "optimizer/"
_STREAK = f"{SCALARS}finite_streak"
_REPORTS = (f"{SCALARS}gradient_norm", f"{SCALARS}learning_rate")
"""The names that start so only tell of the last step. If that was skipped, they may well not be finite."""
_OPTIONAL = (_STREAK, *_REPORTS, f"{SCALARS}consecutive_skipped_steps", "newbob/")
"""These come and go with options that may change between two parts of a run, such as clipping."""
_KERAS_SEED = re.compile(r"(.*/)?seed_generator_state(_\d+)?")
"""Earlier releases stored the counters of Keras 3's random layers, which now follow the stage's seed."""
_LISTED = 12


class State:
    def __init__(self, weights: Mapping[str, tf.Variable], function: OptimizerFunction, newbob: Newbob | None) -> None:
        self.optimizer = function.to_config()["optimizer"]
        self._named = weights
        self.weights = [weight for weight in weights.values() if weight.dtype != tf.string]
        """All of the model's variables that hold numbers."""
        self.variables = {WEIGHTS + name: weight for name, weight in weights.items()}
        self._trained = [key for key, weight in self.variables.items() if weight.trainable and weight.dtype.is_floating]
        for name, weight in weights.items():
            for slot, variable in state_of(function).slots(weight).items():
                self.variables[f"{SLOTS}{name}/{slot}"] = variable
                self._trained.append(f"{SLOTS}{name}/{slot}")
        self.variables.update({SCALARS + name: scalar for name, scalar in state_of(function).scalars.items()})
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

    def restore(self, checkpoint: Checkpoint) -> list[str]:
        """Load all of a checkpoint, or, if it does not fit, nothing. Returns the weights that begin to train now."""
        stored, problems = self._regrouped(_renamed(checkpoint, self._named).tensors), []
        ours, theirs = _state_by_weight(self.variables, self._named), _state_by_weight(stored, self._named)
        fresh = [name for name in self._named if ours[name] and not theirs[name]]
        unsaved = {key for name in fresh for key in ours[name]}
        keys = [key for key in {**self.variables, **stored} if not key.startswith(_OPTIONAL) and key not in unsaved]
        # A float32 copy that the checkpoint lacks starts from its weight.
        keys = [key for key in keys if key in stored or not (key.startswith(SLOTS) and key.endswith(MASTER_SUFFIX))]
        if checkpoint.record.optimizer != self.optimizer:
            problems.append(f"the optimizer was {checkpoint.record.optimizer}, and is now {self.optimizer}")
            keys = [key for key in keys if key.startswith(WEIGHTS)]
        found = {key: misfit(key, stored.get(key), self.variables.get(key)) for key in keys}
        broken = tuple(f"{SLOTS}{key[len(WEIGHTS) :]}/" for key in keys if found[key] and key.startswith(WEIGHTS))
        problems += [problem for key, problem in found.items() if problem and not key.startswith(broken)]
        if problems:
            fix = (
                "Undo the change, or use a new run folder, where trainer.initial_checkpoint can take over the weights."
            )
            raise does_not_fit(checkpoint.path, problems, fix)
        if _STREAK in self.variables and _STREAK not in stored:  # A scale that is newly dynamic starts as configured.
            del stored[f"{SCALARS}loss_scale"]
        for key in stored.keys() & self.variables.keys():
            self.variables[key].assign(stored[key])
        return fresh

    def load_scored_weights(self, checkpoint: Checkpoint) -> bool:
        """Give `weights` the values that a checkpoint's validation saw. Returns False if they do not fit."""
        stored = weights_in(_renamed(checkpoint, self._named), scored_slot(checkpoint.record, checkpoint.tensors))
        weights = {name: weight for name, weight in self._named.items() if weight.dtype != tf.string}
        if any(misfit(name, stored.get(name), weight) for name, weight in weights.items()):
            return False
        for name, weight in weights.items():
            weight.assign(stored[name])
        return True

    def _regrouped(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Give each weight that has moved into a group the algorithm's scalars which it shared until now."""
        stored, trained = dict(tensors), {weight for weight, _ in _slots_in(tensors)}
        for weight, slot in _slots_in(self.variables):
            shared = SCALARS + slot[: -len(PER_WEIGHT)]
            if is_late_in([slot]) and weight in trained and shared in tensors:
                stored.setdefault(f"{SLOTS}{weight}/{slot}", tensors[shared])
                if shared not in self.variables:
                    stored.pop(shared, None)
        return stored


def names_in(keys: Iterable[str], record: Record, weights: Mapping[str, tf.Variable]) -> dict[str, str]:
    """Return the name that a run's checkpoint, which has these keys, stores each of the weights by."""
    stored = {key[len(WEIGHTS) :] for key in keys if key.startswith(WEIGHTS)}
    return stored_names(weights, {name for name in stored if not _is_obsolete(name, weights)}, record.weights)


def _is_obsolete(name: str, weights: Collection[str]) -> bool:
    return name not in weights and bool(_KERAS_SEED.fullmatch(name))


def _renamed(checkpoint: Checkpoint, weights: Mapping[str, tf.Variable]) -> Checkpoint:
    """Return a checkpoint under the names that these weights have here."""
    ours = {stored: name for name, stored in names_in(checkpoint.tensors, checkpoint.record, weights).items()}
    tensors = {}
    for key, value in checkpoint.tensors.items():
        if key.startswith(SLOTS):
            ((name, slot),) = _slots_in([key])
            tensors[f"{SLOTS}{ours.get(name, name)}/{slot}"] = value
        elif not key.startswith(WEIGHTS):
            tensors[key] = value
        elif not _is_obsolete(name := key[len(WEIGHTS) :], weights):
            tensors[WEIGHTS + ours.get(name, name)] = value
    return checkpoint._replace(tensors=tensors)


def _slots_in(keys: Iterable[str]) -> list[tuple[str, str]]:
    """Return the weight's name and the slot's, for each key that is of a slot."""
    return [key[len(SLOTS) :].rpartition("/")[::2] for key in keys if key.startswith(SLOTS)]


def _state_by_weight(keys: Collection[str], weights: Mapping[str, tf.Variable]) -> dict[str, list[str]]:
    """Return the keys of each weight's state. An optimizer that makes variables itself names them after the weight."""
    scalars = [key for key in keys if key.startswith(SCALARS) and not key.startswith(_OPTIONAL)]
    marks = {name: f"/{tensorflow_name_of(weight)}/" for name, weight in weights.items()}
    found = {name: [key for key in scalars if mark in key[len(SCALARS) - 1 :]] for name, mark in marks.items()}
    for weight, slot in _slots_in(keys):
        found.setdefault(weight, []).append(f"{SLOTS}{weight}/{slot}")
    return found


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
    return moving_average.SLOT if moving_average.SLOT in stored else moving_average.OFFSET


def weights_in(checkpoint: Checkpoint, slot: str | None) -> dict[str, np.ndarray]:
    """Return the weights by their names. One that has this slot is replaced by the average which that stands for."""
    weights = {key[len(WEIGHTS) :]: value for key, value in checkpoint.tensors.items() if key.startswith(WEIGHTS)}
    for name, value in weights.items():
        if slot and f"{SLOTS}{name}/{slot}" in checkpoint.tensors:
            weights[name] = moving_average.as_weight(checkpoint.tensors[f"{SLOTS}{name}/{slot}"], value, slot)
    return weights


def late_in(checkpoint: Checkpoint, weights: Mapping[str, tf.Variable]) -> set[str]:
    """Name the weights that need optimizer scalars of their own: they have had them, or have not trained so far."""
    slots = _slots_in(_renamed(checkpoint, weights).tensors)
    untrained = set(weights) - {weight for weight, _ in slots} if slots else set()
    return untrained | {weight for weight, slot in slots if is_late_in([slot])}


def misfit(name: str, stored: np.ndarray | None, variable: tf.Variable | None) -> str | None:
    """Say how a stored value differs from the variable that should take it, if it does."""
    if variable is None:
        return f"{name} is only in the checkpoint"
    if stored is None:
        return f"{name} is not in the checkpoint"
    was, now = (f"{tf.as_dtype(x.dtype).base_dtype.name} {list(x.shape)}" for x in (stored, variable))
    return f"{name} was {was}, and is now {now}" if was != now else None


def does_not_fit(path: Any, problems: Sequence[str], fix: str) -> TrainingError:
    more = [f"and {len(problems) - _LISTED} more"] if len(problems) > _LISTED else []
    lines = "".join(f"  {problem}\n" for problem in [*problems[:_LISTED], *more])
    return TrainingError(f"The checkpoint {path} does not fit:\n{lines}{fix}")
