"""Which group each weight belongs to, and the update of each. None stands for the rest, with the factory's options."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import tensorflow as tf

from ipu_optim.errors import ConfigError
from ipu_optim.spec.groups import Group
from ipu_optim.spec.specification import Spec
from ipu_optim.state.names import AVERAGED_STEPS
from ipu_optim.state.store import Store
from ipu_optim.step import patterns, unmatched, variables
from ipu_optim.step.update import Update
from ipu_optim.targets import Target


class Part(NamedTuple):
    """One group's share of an update."""

    group: Group | None
    positions: Sequence[int]
    """Those of its weights, among all that are updated."""
    function: Any

    def pick(self, items: Sequence[Any]) -> list[Any]:
        return [items[position] for position in self.positions]


class Grouping:
    def __init__(self, spec: Spec, store: Store) -> None:
        self._spec, self._groups, self._store = spec, spec.options.groups, store
        self._weights: dict[int, tf.Variable] = {}
        self._splits: dict[tuple[int, ...], dict[Group | None, list[int]]] = {}
        self._offered: dict[int, tf.Variable] = {}
        averaged = store.scalar(AVERAGED_STEPS, dtype=tf.int32) if spec.options.moving_average else None
        self.steps = [] if averaged is None else [averaged]
        """The counters that the updates read, and that each applied one must advance."""
        self._updates = {
            group: Update(spec.of(group), store, averaged, group.name or group.key if group else None)
            for group in (None, *self._groups)
        }

    @property
    def weights(self) -> list[tf.Variable]:
        """All for which an update was built."""
        return list(self._weights.values())

    def parts_for(
        self, weights: Sequence[tf.Variable], idle: Sequence[tf.Variable], target: Target, *, scales: bool
    ) -> list[Part]:
        """Return the update of each group that has some of these weights, and create its state if need be."""
        key = tuple(map(id, weights))
        if key not in self._splits:
            self._splits[key] = _positions(weights, self._groups)
            self._weights.update(zip(key, weights))
        return [
            Part(
                group,
                positions,
                self._updates[group].function_for([weights[i] for i in positions], idle, target, scales=scales),
            )
            for group, positions in self._splits[key].items()
        ]

    def check_patterns(self, weights: Sequence[tf.Variable]) -> None:
        """Refuse patterns and groups that fit none of the weights that have trained so far, with these."""
        if self._offered.keys() >= set(map(id, weights)):
            return
        offered = {**self._offered, **{id(weight): weight for weight in weights}}
        weights, known = list(offered.values()), [*offered.values(), *self._store.variables()]
        taken, names = _positions(weights, self._groups), [variables.name_of(weight) for weight in weights]
        for key, given in self._spec.patterns.items():
            unmatched.check(key, given, names, known)
        for group in self._groups:
            if group not in taken and any(_fits(weight, group) for weight in weights):
                problem = "matches only weights that earlier groups have taken. Move it up, or remove it."
                raise ConfigError(f"{group.title} {problem}", key=f"{group.key}.match")
            if len(group.patterns) == len(group.match):
                unmatched.check(f"{group.key}.match", group.patterns, names, known)
            own = [names[position] for position in taken.get(group, ())]
            for key, given in self._spec.of(group).patterns.items():
                if own and key in group.stated:
                    unmatched.check(f"{group.key}.{key}", given, own, known)
        self._offered = offered

    def check_sharding(self, sharded_from: int | None) -> None:
        for update in self._updates.values():
            update.check_sharding(sharded_from)


def group_of(weight: tf.Variable, groups: Sequence[Group]) -> Group | None:
    return next((group for group in groups if _fits(weight, group)), None)


def _positions(weights: Sequence[tf.Variable], groups: Sequence[Group]) -> dict[Group | None, list[int]]:
    """Return where the weights of each group are, if it has any: first the rest, then the groups in their order."""
    found: dict[Group | None, list[int]] = {group: [] for group in (None, *groups)}
    for position, weight in enumerate(weights):
        found[group_of(weight, groups)].append(position)
    return {group: positions for group, positions in found.items() if positions}


def _fits(weight: tf.Variable, group: Group) -> bool:
    listed = any(item is weight for item in group.match)
    return listed or patterns.matches(variables.name_of(weight), group.patterns, f"{group.key}.match")
