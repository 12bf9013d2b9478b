"""An optimizer's variables, by name: scalars, and slots under the weights that they belong to."""

from __future__ import annotations

import collections
from typing import Any, Callable, Iterable

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.step import variables

PER_WEIGHT = ".per_weight"
"""Ends the name of a slot that is one weight's own version of a scalar which other weights share."""


class Store:
    """A checkpoint may be restored before the variables exist: its values wait here until they do."""

    def __init__(self, on_new_scalar: Callable[[str, tf.Variable], None]) -> None:
        self.scalars: dict[str, tf.Variable] = {}
        """Under the names that are stored. If several graphs have one, the newest."""
        self._on_new_scalar = on_new_scalar
        self._scalars_by_graph: dict[tf.Graph | None, dict[str, tf.Variable]] = {}
        self._steps_own: set[str] = set()
        self._slots: dict[int, dict[str, tf.Variable]] = {}
        self._weights: dict[int, tf.Variable] = {}  # Holding a weight keeps its id unique.
        self._reserved: set[int] = set()
        self._for_savers: dict[int, tf.Variable] = {}
        self._namesakes: collections.Counter[str] = collections.Counter()
        self.former_names: dict[str, tuple[tf.Variable, str]] = {}
        """Under a mirrored strategy, format 1 stored the algorithm's slots among the scalars, by these names."""
        self._waiting_scalars: dict[str, _compat.SavedValue] = {}
        self._waiting_slots: dict[tuple[int, str], _compat.SavedValue] = {}
        self._on_adopting: Callable[[str, tf.Variable], None] | None = None

    def scalar(self, name: str, value: float = 0, dtype: tf.DType = tf.float32) -> tf.Variable:
        """Return the step's scalar of this name, which is created once per graph."""
        self._steps_own.add(name)
        found = self._scalars_by_graph.get(_compat.root_graph(), {}).get(name)
        return self.adopt(name, variables.create(f"ipu_optim/{name}", value, dtype)) if found is None else found

    def slot(self, weight: tf.Variable, name: str, initial: float = 0, dtype: tf.DType = tf.float32) -> tf.Variable:
        """Return a slot of the weight's shape, which is created if need be."""
        if name not in self.slots_of(weight):
            slot = variables.create(f"{variables.tensorflow_name_of(weight)}/{name}", initial, dtype, like=weight)
            self.adopt_slot(weight, name, slot)
        return self.slots_of(weight)[name]

    def own_scalar(self, weight: tf.Variable, name: str, initial: Any, dtype: tf.DType) -> tf.Variable:
        """Return a weight's own version of the scalar of this name, which is created if need be."""
        if name + PER_WEIGHT not in self.slots_of(weight):
            own = variables.create(f"{variables.tensorflow_name_of(weight)}/{name}{PER_WEIGHT}", initial, dtype)
            self.adopt_slot(weight, name + PER_WEIGHT, own)
            graph = _compat.graph_of(own)
            if graph and name in self._scalars_by_graph.get(graph, {}):  # Format 1 has only the shared ones.
                self._for_savers[id(own)] = _compat.restore_from_if_absent(
                    own, self._scalars_by_graph[graph][name].op.name, PER_WEIGHT
                )
        return self.slots_of(weight)[name + PER_WEIGHT]

    def allow_absent_master(self, weight: tf.Variable, master: str, others: Iterable[str]) -> None:
        """Let a `Saver` open a checkpoint in which this weight has no float32 copy, and slots named after itself."""
        slots, graph = self.slots_of(weight), _compat.graph_of(weight)
        if graph is None or id(slots[master]) in self._for_savers:
            return
        # The index has a name without the start that it shares with the one before, and then 8, 1 for float32.
        mark, scale = f"{master[1:]}\x08\x01", self._scalars_by_graph[graph]["loss_scale"].op.name
        self._for_savers[id(slots[master])] = _compat.restore_from_if_absent(slots[master], scale, mark, as_zero=True)
        for slot in (slots[name] for name in others if name in slots):
            older = "/".join(slot.op.name.rsplit(f"/{master}/", 1))
            self._for_savers[id(slot)] = _compat.restore_from_if_absent(slot, older, mark)

    def adopt(self, name: str, variable: tf.Variable) -> tf.Variable:
        self.scalars[name] = self._scalars_by_graph.setdefault(_compat.graph_of(variable), {})[name] = variable
        self._on_new_scalar(name, variable)
        if self._on_adopting:
            self._on_adopting(name, variable)
        if name in self._waiting_scalars:
            self._waiting_scalars.pop(name).restore_into(variable)
        return variable

    def adopt_slot(self, weight: tf.Variable, name: str, slot: tf.Variable) -> None:
        self._weights[id(weight)] = weight
        self._slots.setdefault(id(weight), {})[name] = slot
        if self._on_adopting:
            self._on_adopting(name, slot)
        if (id(weight), name) in self._waiting_slots:
            self._waiting_slots.pop((id(weight), name)).restore_into(slot)

    def note_former_name(self, former: str, weight: tf.Variable, name: str) -> None:
        self._namesakes[former] += 1
        former += "_" * (self._namesakes[former] - 1)
        self.former_names[former] = weight, name
        if former in self._waiting_scalars:
            self._waiting_scalars.pop(former).restore_into(self.slots_of(weight)[name])

    def is_the_steps(self, name: str) -> bool:
        """Tell the step's scalars from those that an algorithm has made."""
        return name in self._steps_own

    def slots_of(self, weight: tf.Variable) -> dict[str, tf.Variable]:
        return self._slots.get(id(weight), {})

    def reserve(self, weights: Iterable[tf.Variable]) -> None:
        """Keep the slots of weights that have had no gradient yet out of checkpoints, until `release`."""
        self._reserved.update(map(id, weights))

    def release(self, weights: Iterable[tf.Variable]) -> None:
        self._reserved.difference_update(map(id, weights))

    def saved_slots(self) -> list[tuple[tf.Variable, dict[str, tf.Variable]]]:
        """Return each weight that has state to save, with that state."""
        return [(self._weights[key], slots) for key, slots in self._slots.items() if key not in self._reserved]

    def saved_slot(self, weight: tf.Variable, name: str) -> tf.Variable | None:
        return None if id(weight) in self._reserved else self.slots_of(weight).get(name)

    def variables(self) -> list[tf.Variable]:
        """Return those of the current graph, or, if it has none, those of the newest."""
        graph = _compat.root_graph()
        if graph not in self._scalars_by_graph and self._scalars_by_graph:
            graph = list(self._scalars_by_graph)[-1]
        slots = [slot for _, each in self.saved_slots() for slot in each.values() if _compat.graph_of(slot) is graph]
        return [*self._scalars_by_graph.get(graph, {}).values(), *(self._for_savers.get(id(s), s) for s in slots)]

    def restore(self, name: str, value: _compat.SavedValue, weight: tf.Variable | None = None) -> None:
        """Put a saved value into its variable, now or as soon as there is one."""
        if weight is None and name in self.former_names:
            weight, name = self.former_names[name]
        variable = (self.scalars if weight is None else self.slots_of(weight)).get(name)
        if variable is not None:
            self.release([] if weight is None else [weight])
            value.restore_into(variable)
        elif weight is None:
            self._waiting_scalars[name] = value
        elif self._waiting_slots.get((id(weight), name), value).origin.order <= value.origin.order:
            # A weight that is created after two restores gets its slots from the later one first.
            self._weights[id(weight)], self._waiting_slots[id(weight), name] = weight, value

    def clear_absent(self, saved: _compat.SavedObject, is_absent: Callable[[str], bool]) -> None:
        """Restore the variables of some names as zeros, now and as they are created."""

        def clear(name: str, variable: tf.Variable) -> None:
            if is_absent(name) and _compat.graph_of(variable) is graph:
                saved.clear(variable)

        graph, self._on_adopting = _compat.root_graph(), clear
        for variables_by_name in (self.scalars, *self._slots.values()):
            for name, variable in variables_by_name.items():
                clear(name, variable)

    def forget_waiting_values(self) -> None:
        self._waiting_scalars.clear()
        self._waiting_slots.clear()

    @property
    def has_waiting_values(self) -> bool:
        return bool(self._waiting_scalars or self._waiting_slots)

    def waiting_slots(self) -> list[tuple[tf.Variable, str]]:
        return [(self._weights[key], name) for key, name in self._waiting_slots]
