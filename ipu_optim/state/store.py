"""An optimizer's variables in one graph, or in eager mode: scalars by name, and slots under their weights."""

from __future__ import annotations

from typing import Any, Callable, Hashable, Iterable, Mapping, Optional, Sequence, Tuple

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.errors import RestoreError, does_not_fit
from ipu_optim.state import names, variables
from ipu_optim.state.cohorts import Cohort, Cohorts
from ipu_optim.state.formats.saver import SaverEntries
from ipu_optim.state.layout import CohortLayout
from ipu_optim.state.plan import FIRST_COHORT, Plan
from ipu_optim.state.snapshot import Key, Value
from ipu_optim.state.variables import Writer

_Place = Tuple[Optional[int], str]
"""A weight's id and its slot's name, or None and a scalar's flat name."""


class Store:
    """A checkpoint may be restored before the variables exist. Its values wait here until they do."""

    def __init__(self, on_new_variable: Callable[[str, tf.Variable], None]) -> None:
        self.scalars: dict[str, tf.Variable] = {}
        """Under the names that are stored. That includes all else which is under no weight."""
        self.cohorts = Cohorts()
        self.for_savers = SaverEntries()
        self.restored_in_windows: dict[int, tf.Variable] = {}
        self.restored_window_owners: set[int] = set()
        self._on_new_variable = on_new_variable
        self._steps_own: set[str] = set()
        self._slots: dict[int, dict[str, tf.Variable]] = {}
        self._weights: dict[int, tf.Variable] = {}  # Holding a weight keeps its id unique.
        self._reserved: set[int] = set()
        self._by_creation_name: dict[str, tf.Variable] = {}
        self._waiting: dict[_Place, tuple[Value, Writer]] = {}
        self._last_writer: Writer | None = None

    # Creating

    def scalar(self, name: str, value: float = 0, dtype: tf.DType = tf.float32) -> tf.Variable:
        """Return the step's scalar of this name, which is created if need be."""
        if name not in self._steps_own:
            self._steps_own.add(name)
            self.scalars[name] = variables.create(f"ipu_optim/{name}", value, dtype)
            self._fill(self.scalars[name], name, (None, names.flat(name)))
        return self.scalars[name]

    def slot(self, weight: tf.Variable, name: str, initial: float = 0, dtype: tf.DType = tf.float32) -> tf.Variable:
        """Return the step's slot of the weight's shape, which is created if need be."""
        if name not in self.slots_of(weight):
            variable_name = f"{variables.tensorflow_name_of(weight)}/{name}"
            self.add_slot(weight, name, variables.create(variable_name, initial, dtype, like=weight))
        return self.slots_of(weight)[name]

    def own_scalar(
        self, weight: tf.Variable, name: str, initial: Any, dtype: tf.DType, same_as: tf.Variable | None = None
    ) -> tf.Variable:
        """Return a scalar that is stored under a weight. If it is the `same_as` another, the two share their memory."""
        slot = name + names.PER_WEIGHT
        if slot not in self.slots_of(weight):
            variable_name = f"{variables.tensorflow_name_of(weight)}/{slot}"
            if same_as is None:
                own = variables.create(variable_name, initial, dtype)
            else:
                own = _compat.alias(same_as, variable_name)
            self.for_savers.add_own_scalar(own, same_as, shared=self.scalars.get(name))
            self.add_slot(weight, slot, own)
        return self.slots_of(weight)[slot]

    def cohort_scalar(self, cohort: Cohort, name: str, initial: Any, dtype: tf.DType) -> tf.Variable:
        """Return one of the algorithm's scalars for a cohort, which is created if need be."""
        if cohort.is_first:
            if name not in cohort.scalars:
                self.add_algorithms_variable(name, variables.create(name, initial, dtype), cohort)
            return cohort.scalars[name]
        for weight in cohort.members.values():
            cohort.scalars.setdefault(name, self.own_scalar(weight, name, initial, dtype, cohort.scalars.get(name)))
        return cohort.scalars[name]

    def add_algorithms_variable(
        self, name: str, variable: tf.Variable, cohort: Cohort | None = None, *, formerly: str | None = None
    ) -> None:
        """Keep a variable that is under no weight. If the name is taken, underscores are added to it."""
        if cohort:
            cohort.scalars[name] = variable
        older = [(None, self._note_creation_name(formerly, variable))] if formerly and formerly != name else []
        while name in self.scalars:
            name += "_"
        self.scalars[name] = variable
        self._fill(variable, name, (None, names.flat(name)), *older)

    def add_slot(self, weight: tf.Variable, name: str, slot: tf.Variable) -> None:
        self._weights[id(weight)] = weight
        self._slots.setdefault(id(weight), {})[name] = slot
        if name in (names.AVERAGE, names.AVERAGE_OFFSET):
            variables.note_average(weight, slot)
        if name.endswith(names.PER_WEIGHT):
            return self._fill(slot, name, (id(weight), name))
        is_token_count = weight is self.scalars.get(names.TOKEN_COUNT)
        created_as = names.FIRST_TOKEN_COUNT if is_token_count else variables.creation_name(slot)
        return self._fill(slot, name, (id(weight), name), (None, self._note_creation_name(created_as, slot)))

    def _note_creation_name(self, name: str, variable: tf.Variable) -> str:
        """Some files know a variable only by this name, with an underscore for each earlier one that had it."""
        name = names.flat(name)
        while name in self._by_creation_name:
            name += "_"
        self._by_creation_name[name] = variable
        return name

    def leave_cohort(self, weight: tf.Variable) -> None:
        cohort = self.cohorts.remove(weight)
        for name in cohort.scalars if cohort else ():
            self.for_savers.remove(self.slots_of(weight).pop(name + names.PER_WEIGHT, None))

    def reserve(self, weights: Iterable[tf.Variable]) -> None:
        """Keep the slots of weights that have had no gradient yet out of checkpoints, until they train."""
        self._reserved.update(map(id, weights))

    def begin_training(self, weights: Sequence[tf.Variable]) -> None:
        """Take note that these weights have gradients now."""
        self._reserved.difference_update(map(id, weights))
        for absent in self.cohorts.absent_beside(weights):
            self.leave_cohort(absent)

    def note_update(self, weights: Sequence[tf.Variable], traced: Sequence[tf.Variable]) -> None:
        """Take note that an update of these weights is made, and that a graph will hold those that are `traced`."""
        for weight in weights:
            self.cohorts.placed(weight).is_tentative = False
        for weight in traced:
            self.cohorts.placed(weight).is_traced = True

    # Reading

    def has_scalars_for(self, weight: tf.Variable) -> bool:
        """Whether it is settled which of the algorithm's scalars this weight takes."""
        return self.cohorts.of(weight) is not None

    def has_state_for(self, weight: tf.Variable) -> bool:
        """Whether it has slots, or has trained in a run that was restored."""
        return bool(self.slots_of(weight)) or self.cohorts.tags.get(id(weight)) is not None

    def slots_of(self, weight: tf.Variable) -> dict[str, tf.Variable]:
        return self._slots.get(id(weight), {})

    def saved_slots_of(self, weight: tf.Variable) -> dict[str, tf.Variable]:
        return {} if id(weight) in self._reserved else self.slots_of(weight)

    def unshared_state_of(self, weights: Sequence[tf.Variable]) -> list[tuple[tf.Variable, list[tf.Variable]]]:
        """Return each variable that no other weight than these has a part in, with the weights that it serves."""
        keys = set(map(id, weights))
        found = [(slot, [weight]) for weight in weights for slot in self._slots_but_scalars(weight)]
        for cohort in (cohort for cohort in self.cohorts if cohort.members and cohort.members.keys() <= keys):
            found += [(scalar, list(cohort.members.values())) for scalar in cohort.scalars.values()]
        return found

    def _slots_but_scalars(self, weight: tf.Variable) -> list[tf.Variable]:
        return [slot for name, slot in self.slots_of(weight).items() if not name.endswith(names.PER_WEIGHT)]

    @property
    def weights(self) -> list[tf.Variable]:
        """Those that have state, or values that wait for it."""
        return list(self._weights.values())

    def variables(self) -> list[tf.Variable]:
        """Return all that is saved, as the objects to give a `Saver`."""
        slots = [slot for weight in self.weights for slot in self.saved_slots_of(weight).values()]
        return [*self.scalars.values(), *map(self.for_savers.entry_for, slots)]

    # Restoring

    def apply(self, plan: Plan, weights: Mapping[Key, tf.Variable], writer: Writer) -> None:
        """Carry out a plan for these restored weights. Nothing else writes saved values."""
        for key, tag in plan.new_cohorts.items():
            self.leave_cohort(weights[key])
            self.cohorts.tags[id(weights[key])] = tag
        self.cohorts.first_is_taken |= plan.first_cohort_is_taken
        self._reserved.difference_update(id(weights[key]) for key in weights.keys() - set(plan.fresh))
        for cohort in filter(None, (self.cohorts.of(weights[key]) for key in plan.have_begun)):
            cohort.is_tentative = False
        if plan.resets_scalars:
            self.restored_in_windows, self.restored_window_owners = {}, set()
        self.restored_in_windows.update((id(weights[key]), weights[key]) for key in plan.in_windows)
        self.restored_window_owners.update(id(weights[key]) for key in plan.window_owners)

        restored = {*map(id, weights.values()), *([None] if plan.resets_scalars else [])}
        self._waiting = {place: value for place, value in self._waiting.items() if place[0] not in restored}
        values: dict[int, tuple[tf.Variable, Value | None]] = {
            id(variable): (variable, None) for variable in self._to_reset(plan, weights.values())
        }
        existing = {**self._by_creation_name, **{names.flat(name): each for name, each in self.scalars.items()}}
        for (key, name), value in plan.assignments.items():
            variable = (existing if key is None else self.slots_of(weights[key])).get(name)
            if variable is not None:
                values[id(variable)] = variable, _checked(value, variable)
            else:
                self._waiting[None if key is None else id(weights[key]), name] = value, writer
                self._weights.update({} if key is None else {id(weights[key]): weights[key]})
        self._last_writer = writer
        writer.write(list(values.values()))

    def sharing(self, restored: Mapping[Key, tf.Variable]) -> tuple[dict[Key, tf.Variable], list[CohortLayout]]:
        """Return these weights with all others that share scalars with them, and who shares with whom."""
        keys = {id(weight): key for key, weight in restored.items()}
        cohorts = [cohort for cohort in self.cohorts if cohort.is_first or not keys.keys().isdisjoint(cohort.members)]
        others: dict[Key, tf.Variable] = {
            ("not in the file", n): w for cohort in cohorts for n, w in cohort.members.items() if n not in keys
        }
        keys.update({id(weight): key for key, weight in others.items()})

        def described(cohort: Cohort) -> CohortLayout:
            values = {name: each.numpy() for name, each in cohort.scalars.items()} if tf.executing_eagerly() else None
            return CohortLayout([keys[number] for number in cohort.members], cohort.is_first, cohort.is_traced, values)

        return {**restored, **others}, list(map(described, cohorts))

    def describe_restore(self, weights: Sequence[tf.Variable]) -> list[int]:
        """Return numbers from which another worker's `imitate_restore` makes the same variables, without the file."""
        numbers: dict[Hashable, int] = {None: 0, FIRST_COHORT: 1}
        tags = (self.cohorts.tags.get(id(weight)) for weight in weights)
        return [self.cohorts.first_is_taken, *(numbers.setdefault(tag, len(numbers)) for tag in tags)]

    def imitate_restore(self, weights: Sequence[tf.Variable], description: Sequence[int]) -> None:
        special: Mapping[int, Hashable] = {0: None, 1: FIRST_COHORT}
        self.cohorts.first_is_taken = bool(description[0])
        self.cohorts.tags = {id(weight): special.get(n, (n,)) for weight, n in zip(weights, description[1:])}

    def _to_reset(self, plan: Plan, weights: Iterable[tf.Variable]) -> list[tf.Variable]:
        """Return what goes back to its first value, unless the plan has a value for it."""
        found = [slot for weight in weights for slot in self._slots_but_scalars(weight)]
        if plan.resets_scalars:
            cohorts = {id(scalar) for cohort in self.cohorts for scalar in cohort.scalars.values()}
            found += [scalar for scalar in self.scalars.values() if id(scalar) not in cohorts]
            found += [s for slots in self._slots.values() for name, s in slots.items() if _is_a_windows(name)]
        return found

    def _fill(self, variable: tf.Variable, name: str, *places: _Place) -> None:
        """Give a new variable the value that has waited for it."""
        self._on_new_variable(name, variable)
        waiting = [self._waiting.pop(place) for place in places if place in self._waiting]
        with tf.init_scope():
            if waiting:
                waiting[0][1].write([(variable, _checked(waiting[0][0], variable))])
            elif self._last_writer:
                self._last_writer.starts_fresh(variable)

    def reset(self, writer: Writer) -> None:
        """Give every variable its first value, and forget what was restored."""
        self._waiting, self._last_writer, self.cohorts.tags = {}, None, {}
        writer.write([(variable, None) for variable in self.variables()])

    @property
    def has_waiting_values(self) -> bool:
        return bool(self._waiting)

    def waiting_names(self) -> list[str]:
        """Name the restored state that is named after some weight, and that no variable has taken yet."""
        return [name for key, name in self._waiting if key is None and "." in name and not names.is_report(name)]

    def waiting_weights(self) -> list[tf.Variable]:
        """Return those that a restore has left with values but no variables, or with slots but no scalars."""
        keys = {key for key, name in self._waiting if key is not None and name != names.MASTER}
        keys.update(key for key in self.cohorts.tags if self._slots.get(key) and key not in self._reserved)
        return [weight for key, weight in self._weights.items() if key in keys]


def _is_a_windows(slot: str) -> bool:
    return slot in (*names.ACCUMULATORS.values(), *(name + names.PER_WEIGHT for name in names.WINDOW_SCALARS))


def _checked(value: Value, variable: tf.Variable) -> Value:
    """A stock optimizer declares no shapes, so the plan could not check them."""
    if tuple(value.shape) != tuple(variable.shape):
        problem = f"{variable.name} was {list(value.shape)}, and is now {list(variable.shape)}"
        raise RestoreError(
            does_not_fit("The saved optimizer state", [problem], "Undo the change, or load the weights alone.")
        )
    return value
