"""An optimizer's state as Keras saves it: by each weight's position.

Layer names change between processes, and a SavedModel with TensorFlow's slots loads only where their owner's class
is known.
"""

from __future__ import annotations

import itertools
import re
import warnings
from typing import Any, Collection, Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim import _compat
from ipu_optim._compat.keras import initialize_with_model, read
from ipu_optim.errors import ConfigWarning
from ipu_optim.step import variables
from ipu_optim.step.restoring import may_be_absent, only_informs
from ipu_optim.step.state import OptimizerState, is_founder_in, is_late_in, warn_of_inherited_age
from ipu_optim.step.store import PER_WEIGHT

RATE = "base_learning_rate"
_SLOT = re.compile(r"weight_(\d+)\.(.*)")


class PositionalState:
    def __init__(self, state: OptimizerState) -> None:
        self._state = state
        self.weights: list[Any] = []
        self.variables: dict[str, tf.Variable] = {}
        self.trackable = _compat.SavedByKeeper(self)
        self._expected: Collection[str] = ()
        self._waiting: Mapping[str, Any] | None = None
        self._waiting_in_checkpoint: dict[str, _compat.SavedValue] = {}
        self._checks_positions = False
        self._checkpoint: _compat.SavedObject | None = None
        self._aliases: dict[tuple[str, int], tf.Variable] = {}
        self.refresh()

    def build(self, weights: Sequence[Any]) -> None:
        """Create state for all the weights that may train, so that what is saved does not depend on the loss."""
        given, known = ({id(_compat.unwrap(w)): w for w in some} for some in (weights, self.weights))
        if given.keys() <= known.keys():
            return
        loaded = dict(self.variables)  # These have their saved values, or ones that were assigned since.
        self.weights = list((given if given.keys() >= known.keys() else {**known, **given}).values())
        self._create(given.values())
        if self._waiting:
            with tf.init_scope():
                self.load({**self._waiting, **loaded})

    def after_update(self) -> None:
        """Weights that have had no gradient so far will start late. Their own scalars must be saved as well."""
        idle = [weight for weight in self._training(self.weights) if not self._state.has_age(weight)]
        self._state.create(idle, accumulators=False)
        if len(self.variables) != len(self._state.variables()):
            self.refresh()

    def expect(self, names: Collection[str]) -> None:
        """Make the variables match the saved state that has these names, as far as the weights are known."""
        self._expected = names
        if self.weights:
            self._create(self.weights)

    def refresh(self) -> None:
        found = dict(sorted(self._state.scalars.items()))
        for position, weight in enumerate(self.weights):
            found.update({f"weight_{position}.{name}": slot for name, slot in self._state.slots(weight).items()})
        self.variables = {}
        for name, variable in found.items():
            name = name.replace("/", ".")
            if (name, id(variable)) not in self._aliases:  # HDF5 needs distinct names, and a checkpoint objects.
                self._aliases[name, id(variable)] = _compat.alias(variable, name)
                initialize_with_model(variable)
                self._clear_if_absent(name, self._aliases[name, id(variable)])
            self.variables[name] = self._aliases[name, id(variable)]
        waiting, self._waiting_in_checkpoint = self._waiting_in_checkpoint, {}
        for name, value in waiting.items():
            self.restore(name, value)

    def _clear_if_absent(self, name: str, variable: tf.Variable) -> None:
        if self._checkpoint and _is_optional(name) and name not in self._checkpoint.names:
            self._checkpoint.clear(variable)

    def _current_names(self) -> dict[str, str]:
        """Map the names that format 1 gave slots under a mirrored strategy to today's."""
        position = {id(_compat.unwrap(weight)): number for number, weight in enumerate(self.weights)}
        former = self._state.former_names().items()
        return {
            old.replace("/", "."): f"weight_{position[id(w)]}.{slot}" for old, (w, slot) in former if id(w) in position
        }

    def _training(self, weights: Iterable[Any]) -> list[tf.Variable]:
        plain, var_list = [_compat.unwrap(weight) for weight in self.weights], self._state.spec.options.var_list
        chosen = variables.chosen_among(plain, var_list)
        return [weight for weight in map(_compat.unwrap, weights) if id(weight) in chosen]

    def _create(self, weights: Iterable[Any]) -> None:
        if self._checks_positions:
            self._check_positions(set(_slots_by_position(self._expected)))
        for position, slots in _slots_by_position(self._expected).items():
            if position < len(self.weights):
                weight = _compat.unwrap(self.weights[position])
                if self._state.is_founder(weight) and is_late_in(slots):
                    warn_of_inherited_age("Load into a model that has not trained yet.")
                self._state.resume(weight, slots)
        self._expected = ()
        self._state.create(self._training(weights), accumulators=True)
        self.refresh()

    def _check_positions(self, saved: set[int]) -> None:
        """Freezing a layer shifts the positions after it, which a `var_list` does not."""
        self._checks_positions = False
        training = set(map(id, self._training(self.weights)))
        ours = {number for number, weight in enumerate(self.weights) if id(_compat.unwrap(weight)) in training}
        if saved and saved != ours and (saved == set(range(len(saved))) or max(saved) >= len(self.weights)):
            message = (
                f"The checkpoint has optimizer state for {len(saved)} weights, and {len(ours)} train here. It is "
                "matched by position, so it may reach the wrong ones. Restore with the same layers frozen as when it "
                "was saved, and unfreeze them once the model has trained on a batch."
            )
            warnings.warn(message, ConfigWarning, stacklevel=3)

    # Keras's own formats

    def values(self) -> dict[str, Any]:
        return {**(self._waiting or {}), **{name: variable.numpy() for name, variable in self.variables.items()}}

    def load(self, values: Mapping[str, Any]) -> None:
        """Take a saved state. One that does not fit gives a warning, as in Keras, so that the weights still load."""
        self._waiting, self._checkpoint, values = None, None, self._with_our_optionals(values)
        if not self.weights and values.keys() > self.variables.keys():  # The rest is loaded when it is built.
            self._expected, self._waiting = list(values), values
            values = {name: values[name] for name in self.variables}
        elif not self._differences(self._renamed(values), ignoring=PER_WEIGHT):
            self.expect(list(values))
            values = self.completed(values)
        differences = self._differences(values)
        if differences:
            message = f"The saved optimizer state does not fit, and is not loaded: {'; '.join(differences[:3])}."
            warnings.warn(message, ConfigWarning, stacklevel=2)
            return
        if RATE in values:
            self._check_rate(np.asarray(values[RATE]))
        for name, variable in self.variables.items():
            variable.assign(tf.cast(values[name], variable.dtype))

    def _with_our_optionals(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Give zeros for what can start so and is not saved, and leave out the metrics that are not here."""
        ours = {name: v for name, v in self.variables.items() if _is_optional(name) and name not in values}
        is_unused = {name for name in values if only_informs(name) and name not in self.variables}
        zeros = {name: np.zeros(variable.shape, variable.dtype.as_numpy_dtype) for name, variable in ours.items()}
        return {**zeros, **{name: value for name, value in values.items() if name not in is_unused}}

    def _check_rate(self, saved: Any) -> None:
        """Callbacks change the rate, so it is state. But who gave the factory another one expects to get that."""
        given = self._state.spec.options.learning_rate
        known = [given, *([read(self.variables[RATE])] if tf.executing_eagerly() else [])]
        if np.float32(saved) not in map(np.float32, known):
            message = (
                f"The saved learning rate, {float(saved):.6g}, replaces the factory's {given:.6g}. To use another, "
                "set optimizer.learning_rate after loading."
            )
            warnings.warn(message, ConfigWarning, stacklevel=3)

    def _renamed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Give a file's values today's names, and drop the shared scalars if all weights here have their own."""
        current, unused = self._current_names(), set(self._shared_names().values()) - set(self.variables)
        return {current.get(name, name): value for name, value in values.items() if name not in unused}

    def completed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Give the weights that have scalars of their own here, and none in `values`, the shared ones."""
        shared = {own: values[name] for own, name in self._shared_names().items() if name in values}
        values = self._renamed(self._with_our_optionals(values))
        return {
            **dict.fromkeys(name for name in self.variables if name in shared or name in values),
            **shared,
            **values,
        }

    def names_for(self, arrays: Sequence[Any]) -> list[str] | None:
        """Name the values that `set_weights` is given, or return None if they fit no state of these weights."""
        if all(hasattr(array, "parent") for array in arrays):  # They are datasets of an HDF5 file.
            return [array.name.rpartition("/")[2].partition(":")[0] for array in arrays]
        shapes = [tuple(array.shape) for array in arrays]
        shape_of = {name: tuple(variable.shape) for name, variable in self.variables.items()}
        if shapes == list(shape_of.values()):
            return list(shape_of)
        # Other weights than here may have started late, which shows by the scalars among their slots.
        names = [name for name in shape_of if not _SLOT.fullmatch(name)]
        slots = _slots_by_position(name for name in shape_of if not name.endswith(PER_WEIGHT))
        for position, shared in slots.items():
            late = sorted([*shared, *(name + PER_WEIGHT for name in self._state.algorithm_scalars)])
            late, shared = ([f"weight_{position}.{slot}" for slot in each] for each in (late, shared))
            fits = shapes[len(names) : len(names) + len(late)] == [shape_of.get(name, ()) for name in late]
            names += late if fits else shared
        return names if shapes == [shape_of.get(name, ()) for name in names] else None

    def _differences(self, values: Mapping[str, Any], ignoring: str | None = None) -> list[str]:
        saved = {name: tuple(value.shape) for name, value in values.items()}
        own = {name: tuple(variable.shape) for name, variable in self.variables.items()}
        return [
            f"{name} is {saved.get(name, 'absent')} in the file and {own.get(name, 'absent')} here"
            for name in {**own, **saved}
            if saved.get(name) != own.get(name) and not (ignoring and name.endswith(ignoring))
        ]

    def _shared_names(self) -> dict[str, str]:
        """Map the name of each weight's own scalar to that of the shared one, which a file may have in its place."""
        own = [name for name in self.variables if name.endswith(PER_WEIGHT)]
        return {name: name[: -len(PER_WEIGHT)].partition(".")[2] for name in own}

    # tf.train.Checkpoint

    @property
    def label(self) -> str:
        return self._state.label

    def saved_variables(self) -> Mapping[str, tf.Variable]:
        return self.variables

    def begin_restore(self, saved: _compat.SavedObject) -> None:
        slots = set().union(*_slots_by_position(saved.names).values())
        refused = self._state.before_loading(saved, slots)
        saved.refused = {name for name in saved.names if _SLOT.sub(r"\2", name) in refused or name in refused}
        self._checks_positions, self._checkpoint = True, saved
        for name, variable in self.variables.items():
            self._clear_if_absent(name, variable)
        self.expect(set(saved.names) - saved.refused)
        if RATE in self.variables and RATE in set(saved.names) - saved.refused:
            self._check_rate(saved.read(RATE))
        for own, shared in self._shared_names().items():
            if own not in saved.names and shared in saved.names and shared not in saved.refused:
                saved.copy_into(shared, self.variables[own])

    def restore(self, name: str, value: _compat.SavedValue, weight: Any = None) -> None:
        if name == "applied_steps" and self._state.spec.options.groups and not self.weights:
            self._await_grouped_weights(value)
        if name not in self.variables:
            name = self._current_names().get(name, name)
        if name in self.variables:
            value.restore_into(self.variables[name])
        else:
            self._waiting_in_checkpoint[name] = value

    def _await_grouped_weights(self, value: _compat.SavedValue) -> None:
        """A weight that shared the algorithm's scalars may be in a group here, and get its own once it is built."""
        names = set(value.origin.names) - value.origin.refused
        shared = [name for name in names if not _SLOT.fullmatch(name) and self._state.may_be_the_algorithms(name)]
        founders = [position for position, slots in _slots_by_position(names).items() if is_founder_in(slots)]
        for position, name in itertools.product(founders, shared):
            self._waiting_in_checkpoint[f"weight_{position}.{name}{PER_WEIGHT}"] = value.sibling(name)


def _is_optional(name: str) -> bool:
    return may_be_absent(_SLOT.sub(r"\2", name))


def _slots_by_position(names: Iterable[str]) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for match in filter(None, map(_SLOT.fullmatch, names)):
        found.setdefault(int(match[1]), []).append(match[2])
    return found
