"""Optimizer state as `tf.train.Checkpoint` sees it."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.step import variables


class Store(_compat.LazyTrackable):
    """Holds scalars by name and per-weight state as slots, in the layout of a stock optimizer.

    A checkpoint may be restored before the state exists: values are filled in as it is created.
    """

    # Users see the members of this class on `OptimizerFunction`, so those for the rest of the package have an
    # underscore: `_scalar` and `_slot` create state, `_keep` and `_keep_slot` adopt an algorithm's own,
    # `_is_the_steps` tells the two apart, and `_scalars` has all scalars under the names that are stored.

    def __init__(self) -> None:
        self._scalars: dict[str, tf.Variable] = {}
        self._scalars_by_graph: dict[tf.Graph | None, dict[str, tf.Variable]] = {}
        self._created: dict[tuple[str, tf.Graph | None], tf.Variable] = {}
        self._slots: dict[tuple[int, str], tuple[tf.Variable, tf.Variable]] = {}
        self._pending: dict[tuple[int, str], tuple[Any, Any]] = {}

    def get_slot_names(self) -> list[str]:
        """Return the names of the state that is kept per weight."""
        return sorted({name for _, name in self._slots})

    def get_slot(self, var: Any, name: str) -> tf.Variable | None:
        """Return one piece of a weight's state, or None if there is none."""
        entry = self._slots.get((id(_compat.unwrap(var)), name))
        return entry[1] if entry else None

    def variables(self) -> list[tf.Variable]:
        """Return all the state that exists so far. If several graphs have some, that of the current or latest."""
        self._complete_state()
        graph = _compat.root_graph()
        scalars = self._scalars_by_graph.get(graph)
        if scalars is None and self._scalars_by_graph:
            graph, scalars = list(self._scalars_by_graph.items())[-1]
        slots = [slot for _, slot in self._slots.values() if _compat.graph_of(slot) is graph]
        return [*(scalars or {}).values(), *slots]

    def _keep(self, name: str, variable: tf.Variable) -> tf.Variable:
        self._scalars[name] = self._scalars_by_graph.setdefault(_compat.graph_of(variable), {})[name] = variable
        with tf.init_scope():
            self._track_trackable(variable, name, overwrite=True)
        return variable

    def _scalar(self, name: str, value: float = 0, dtype: tf.DType = tf.float32) -> tf.Variable:
        """Return the scalar of this name, which is created once per graph."""
        key = (name, _compat.root_graph())
        if key not in self._created:
            self._created[key] = self._keep(name, variables.create(f"ipu_optim/{name}", value, dtype))
        return self._created[key]

    def _is_the_steps(self, name: str) -> bool:
        return any(name == own for own, _ in self._created)

    def _keep_slot(self, weight: tf.Variable, name: str, slot: tf.Variable) -> tf.Variable:
        key = (id(weight), name)
        self._slots[key] = (weight, slot)  # Holding the weight keeps its id unique.
        if key in self._pending:
            with tf.init_scope():
                self._pending.pop(key)[1].restore(slot)
        return slot

    def _slot(self, weight: tf.Variable, name: str, initial: float = 0) -> tf.Variable:
        """Return a float32 slot, which is created if need be."""
        slot = self.get_slot(weight, name)
        if slot is None:
            slot = variables.create(f"{variables.name_of(weight)}/{name}", initial, like=weight)
            self._keep_slot(weight, name, slot)
        return slot

    def _create_or_restore_slot_variable(self, slot_variable_position: Any, slot_name: str, variable: Any) -> None:
        """TensorFlow calls this for each slot in a checkpoint that it restores."""
        slot = self.get_slot(variable, slot_name)
        if slot is None:
            weight = _compat.unwrap(variable)
            self._pending[id(weight), slot_name] = (weight, slot_variable_position)
        else:
            slot_variable_position.restore(slot)
