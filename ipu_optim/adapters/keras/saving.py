"""A Keras optimizer's state, as the entries that Keras saves and loads."""

from __future__ import annotations

import dataclasses
import warnings
import weakref
from typing import Any, Mapping, MutableMapping, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim import _compat
from ipu_optim._compat.keras import initialize_with_model, session, weights_that_may_train
from ipu_optim.errors import ConfigWarning, RestoreError, does_not_fit, listed
from ipu_optim.state.formats import checkpoint
from ipu_optim.state.formats import keras as file_format
from ipu_optim.state.names import BASE_RATE, flat
from ipu_optim.state.plan import Policy
from ipu_optim.state.snapshot import Key, Notes, Raw
from ipu_optim.state.variables import Writer, name_of, tensorflow_name_of
from ipu_optim.step import variables
from ipu_optim.step.state import OptimizerState

_WEIGHTS_ALONE = "Undo the change, or take the weights alone: load them before compile(), or pass compile=False."


class SavedState:
    def __init__(self, state: OptimizerState) -> None:
        self._state = state
        self.trackable = _compat.SavedByKeeper(self)
        self.trainable: list[Any] = []
        """The weights that the optimizer was built for."""
        self._models: list[weakref.ref[Any]] = []
        self._unmatched: tuple[Raw, Writer] | None = None
        """What was loaded before there were weights to give it to."""
        self._aliases: dict[tuple[str, int], tf.Variable] = {}
        self._last_restore: _compat.SavedObject | None = None
        self._initialize()

    def note_model(self, model: Any) -> None:
        """A model's frozen weights keep their positions, which the optimizer alone would not know of."""
        if all(known() is not model for known in self._models):
            self._models.append(weakref.ref(model))

    def build(self, weights: Sequence[Any]) -> None:
        """Create state for all the weights that may train, so that what is saved does not depend on the loss."""
        given, known = ({id(_compat.unwrap(w)): w for w in some} for some in (weights, self.trainable))
        if given.keys() <= known.keys():
            return
        self.trainable = list((given if given.keys() >= known.keys() else {**known, **given}).values())
        if self._unmatched:
            raw, writer = self._unmatched
            self._state.load(raw, self._matched(raw), Policy.WEIGHTS_ADDED, writer, _WEIGHTS_ALONE)
            self._unmatched = None
        self._create(weights)

    def after_update(self) -> None:
        """Weights that have had no gradient so far will start late. Their own scalars must be saved as well."""
        idle = [weight for weight in self._chosen(self.trainable) if not self._state.store().has_scalars_for(weight)]
        self._state.create(idle, accumulators=False, idle=True)
        self._initialize()

    def _create(self, weights: Sequence[Any]) -> None:
        due = {id(weight): weight for weight in (*self._chosen(weights), *self._state.store().waiting_weights())}
        self._state.create(list(due.values()), accumulators=True)
        self._initialize()
        known = [flat(tensorflow_name_of(weight)) for weight in self._weights()]
        for name in self._state.store().waiting_names():  # An optimizer that makes its own variables names them so.
            if not any(weight in name for weight in known):
                raise _refusal(f"it has {name}, and no weight here has that name; give the layers names")

    def _initialize(self) -> None:
        for variable in self._state.store().variables() if _compat.root_graph() else ():
            initialize_with_model(variable)

    def _chosen(self, weights: Sequence[Any]) -> list[tf.Variable]:
        plain, var_list = [_compat.unwrap(weight) for weight in self.trainable], self._state.spec.options.var_list
        chosen = variables.chosen_among(plain, var_list)
        return [weight for weight in map(_compat.unwrap, weights) if id(weight) in chosen]

    def _living_models(self) -> list[Any]:
        return [model for model in (known() for known in self._models) if model is not None]

    def _weights(self) -> list[tf.Variable]:
        """Return the weights in the order of their positions."""
        of_models = [weight for model in self._living_models() for weight in weights_that_may_train(model)]
        return list({id(weight): weight for weight in map(_compat.unwrap, (*of_models, *self.trainable))}.values())

    # Saving

    def saved_variables(self) -> dict[str, tf.Variable]:
        self._state.create_restored()
        found = file_format.entries(self._state.scalars, [self._state.slots(weight) for weight in self._weights()])
        if self._unmatched:
            raw = self._unmatched[0]
            slots = [raw.slots.get(position, {}) for position in range(len(raw.notes.weights or raw.slots))]
            for name, value in file_format.entries(raw.scalars, slots).items() if tf.executing_eagerly() else ():
                if name not in found:
                    found[name] = self._aliases.setdefault(
                        (name, id(value)), _compat.on_the_host(np.asarray(value), name)
                    )
        for name, variable in found.items():
            if (name, id(variable)) not in self._aliases:  # HDF5 needs distinct names, and a checkpoint objects.
                self._aliases[name, id(variable)] = _compat.alias(variable, name)
            if self._last_restore:
                self._last_restore.mark_as_restored(self._aliases[name, id(variable)])
        return {name: self._aliases[name, id(variable)] for name, variable in found.items()}

    def _notes(self) -> Notes:
        theirs = self._unmatched[0].notes if self._unmatched else None
        weights = theirs.weights if theirs else [name_of(weight) for weight in self._weights()]
        is_whole = theirs.lists_whole_model if theirs else bool(self._living_models())
        return dataclasses.replace(self._state.notes(), weights=weights, lists_whole_model=is_whole)

    def saved_words(self) -> list[str]:
        return checkpoint.as_words(self._notes())

    def listed_variables(self) -> dict[str, tf.Variable]:
        """Return the entries for a format that has only arrays. The first says what the others are."""
        found = self.saved_variables()
        contents = _compat.on_the_host(file_format.contents(self._notes(), list(found)), file_format.CONTENTS)
        initialize_with_model(contents)
        return {file_format.CONTENTS: contents, **found}

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        for name, variable in self.listed_variables().items():
            store[name] = variable.numpy()

    # Loading

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        """A file without an optimizer has an empty store for it."""
        values = {name: _array(store[name]) for name in store.keys()}  # noqa: SIM118 (it is no dict)
        if values:
            self.load(file_format.read(values), Writer(session()))

    def set_weights(self, arrays: Sequence[Any]) -> None:
        """Take the datasets of an HDF5 file, or the values of `listed_variables`, with or without the first."""
        if all(hasattr(array, "parent") for array in arrays):
            names = [array.name.rpartition("/")[2].partition(":")[0] for array in arrays]
            return self.load_own_variables(dict(zip(names, arrays)))
        values, ours = [np.asarray(array) for array in arrays], self.saved_variables()
        names, words = file_format.names_in(values[0]) or list(ours), self.saved_words()
        if len(names) != len(values):
            raise ValueError("Give set_weights one array for each of the optimizer's variables, once it is built.")
        self.load(file_format.read(dict(zip(names, values)), words), Writer(session()))

    def restore(self, saved: _compat.SavedObject, weights: Mapping[int, tf.Variable] | None) -> None:
        self.load(file_format.read(saved.children, saved.empty_children), checkpoint.RestoreWriter(saved))
        self._last_restore = saved

    def load(self, raw: Raw, writer: Writer) -> None:
        if "applied_steps" not in raw.scalars:
            raise _refusal("another optimizer than ipu_optim's has saved it")
        can_wait = raw.slots and not self.trainable and not (raw.notes.weights and self._weights())
        waits = can_wait and (raw.notes.weights or self._of_older_file(raw) is None)
        weights = {} if waits else self._matched(raw)
        raw = file_format.renamed(raw, {key: name_of(weight) for key, weight in weights.items()})
        self._state.load(raw, weights, Policy.RESUME, writer, _WEIGHTS_ALONE)
        self._unmatched = (raw, writer) if waits else None
        self._check_rate(raw)
        if self.trainable:
            self._create(self.trainable)

    def _matched(self, raw: Raw) -> dict[Key, tf.Variable]:
        """Return all weights, under their positions in the file if they have one."""
        ours, notes = self._weights(), raw.notes
        if notes.weights is None:
            found = self._of_older_file(raw)
        else:
            whole_models = notes.lists_whole_model and bool(self._living_models())
            positions = file_format.positions(notes.weights, list(map(name_of, ours)), whole_models=whole_models)
            found = None if positions is None else {theirs: ours[position] for theirs, position in positions.items()}
        if found is None and raw.slots:
            saved = listed(notes.weights, 5) if notes.weights else f"{len(raw.slots)} weights, by their positions"
            raise _refusal(f"it is of {saved}, which cannot be matched with {listed(list(map(name_of, ours)), 5)}")
        matched: dict[Key, tf.Variable] = dict((found or {}).items())
        keys = set(map(id, matched.values()))
        return {**matched, **{("not in the file", n): w for n, w in enumerate(ours) if id(w) not in keys}}

    def _of_older_file(self, raw: Raw) -> dict[int, tf.Variable] | None:
        """Such a file counts the weights that trained. Layers may have been frozen since the optimizer was built."""
        in_models = [weight for model in self._living_models() for weight in model.trainable_weights]
        for weights in ([_compat.unwrap(w) for w in each] for each in (self.trainable or in_models, self._weights())):
            chosen = variables.chosen_among(weights, self._state.spec.options.var_list) if weights else {}
            if set(raw.slots) == {position for position, weight in enumerate(weights) if id(weight) in chosen}:
                return dict(enumerate(weights))
        return None

    def _check_rate(self, raw: Raw) -> None:
        """An older file does not say whether a callback has changed its rate, or the factory had another."""
        given = self._state.spec.options.learning_rate
        if raw.notes.factory_rate is None and BASE_RATE in raw.scalars and BASE_RATE in self._state.scalars:
            saved = np.asarray(raw.scalars[BASE_RATE])
            if saved != np.float32(given):
                message = (
                    f"This older file has the rate {float(saved):.6g}, and the run goes on with that, not with the "
                    f"factory's {given:.6g}. To use another, set optimizer.learning_rate after loading."
                )
                warnings.warn(message, ConfigWarning, stacklevel=2)


def _refusal(problem: str) -> RestoreError:
    return RestoreError(does_not_fit("The saved optimizer state", [problem], _WEIGHTS_ALONE))


def _array(dataset: Any) -> np.ndarray:
    """Read an HDF5 dataset. The format has no bfloat16, which it holds as plain pairs of bytes."""
    value = np.asarray(dataset[...])
    return value.view(tf.bfloat16.as_numpy_dtype) if value.dtype.kind == "V" else value
