"""`OptimizerState`, which owns every variable of an optimizer. It has identity, where its `Spec` has only a value."""

from __future__ import annotations

import functools
import sys
from typing import Any, Mapping, Sequence

import tensorflow as tf

from ipu_optim import _compat, targets
from ipu_optim.backend import SDK
from ipu_optim.errors import ConfigError, RestoreError, does_not_fit, suggest
from ipu_optim.spec import rate
from ipu_optim.spec.specification import Spec
from ipu_optim.state import names
from ipu_optim.state.formats import checkpoint
from ipu_optim.state.migrations import normalize
from ipu_optim.state.plan import Plan, Policy, plan_restore
from ipu_optim.state.snapshot import Key, Notes, Raw
from ipu_optim.state.store import Store
from ipu_optim.state.variables import Writer, name_of, named
from ipu_optim.step import restoring, variables
from ipu_optim.step.step import Step

_WEIGHTS_ALONE = (
    "Undo the change, or leave the optimizer out of the Checkpoint to take the weights alone. "
    "ipu_optim.training.warm_start can take the moments too."
)


class StateOwner(_compat.SavedWithSlots, _compat.TracedByIdentity):
    """What users hold a state by: the object that goes into a checkpoint, or into a `tf.function`."""

    def __init__(self, spec: Spec) -> None:
        self._state = OptimizerState(spec, self)
        _compat.SavedWithSlots.__init__(self, self._state)
        _compat.TracedByIdentity.__init__(self)


def state_of(owner: StateOwner) -> OptimizerState:
    """The rest of the package reaches a state through this, so that the public class does not show it."""
    return owner._state


class OptimizerState:
    """There is one set of variables for each graph that the optimizer is used in, and one for eager mode."""

    def __init__(self, spec: Spec, owner: StateOwner) -> None:
        self.spec, self.owner = spec, owner
        self.lends_averages = False
        """Whether the weights hold their averages for a while, and no variable holds what was trained."""
        self._stores: dict[tf.Graph | None, Store] = {}
        self._steps: dict[tf.Graph | None, Step] = {}
        self._trained: set[int] = set()
        self._restored_by: dict[int, int] = {}
        if SDK in sys.modules or not tf.executing_eagerly():  # Stages may be traced before this is heard of again.
            _compat.watch_owners()

    # Making updates

    def store(self) -> Store:
        graph = _compat.root_graph()
        if graph not in self._stores:
            self._stores[graph] = Store(functools.partial(_compat.restore_by_name, self.owner))
        return self._stores[graph]

    def step(self) -> Step:
        graph = _compat.root_graph()
        if graph not in self._steps:
            self._steps[graph] = Step(self.spec, self.store())
        return self._steps[graph]

    def begin_training(self, weights: Sequence[tf.Variable], idle: Sequence[tf.Variable]) -> None:
        """Take note that these weights have gradients now. The `idle` ones came with None."""
        self.step().grouping.check_patterns([*weights, *idle])
        if self.spec.options.var_list is None:
            _refuse_statistics([weight for weight in weights if id(weight) not in self._trained])
        self._check_rate_for_another_model(weights)
        self.store().begin_training(weights)

    def _check_rate_for_another_model(self, weights: Sequence[tf.Variable]) -> None:
        """A graph has a state of its own. In eager mode, a model that is built anew meets the old one's schedule."""
        options, keys = self.spec.options, set(map(id, weights))
        is_scheduled = options.learning_rate is not None and not isinstance(options.learning_rate, (float, tf.Variable))
        follows_it = (
            is_scheduled and "global_step" not in options.outputs and not any(g.has_rate for g in options.groups)
        )
        if follows_it and self._trained and keys.isdisjoint(self._trained) and _compat.root_graph() is None:
            with tf.init_scope():
                steps = int(self.step().counters.metrics["applied_steps"].numpy())
                later = (steps + options.first_step + ahead for ahead in (0, 1, steps))
                has_ended = steps and not any(rate.on_host(options, step) for step in later)
            if has_ended:
                raise ConfigError(
                    f"This optimizer function has made {steps} updates of other weights, and its rate has fallen to 0, "
                    "so these would not train. Call its reset() first, or give the new model a new function."
                )
        self._trained |= keys

    def reset(self, session: tf.compat.v1.Session | None) -> None:
        if not session and (_compat.root_graph() or set(self._steps) - {None}) and self._steps:
            raise ValueError("Variables in a graph have values only in a session. Pass one.")
        store = self._stores.get(session.graph if session else _compat.root_graph())
        if store:
            store.reset(Writer(session))

    def change_spec(self, spec: Spec) -> bool:
        """Take other options, unless variables were made for the present ones. Returns whether that was done."""
        if not self._steps:
            self.spec = spec
        return not self._steps

    def create(self, weights: Sequence[tf.Variable], *, accumulators: bool, idle: bool = False) -> None:
        """Create the state that the first update of these weights would. If `idle`, they may begin one by one."""
        step = self.step()
        for weight in weights:
            variables.check_supported(weight)
        if weights:
            step.parts_for(weights, targets.current(), idle=weights if idle else ())
        if weights and accumulators and (self.spec.options.gradient_accumulation_count or 1) > 1:
            step.windows.create(weights)

    # Reading the state

    @property
    def is_unused(self) -> bool:
        return not (self._steps or any(store.has_waiting_values for store in self._stores.values()))

    @property
    def scalars(self) -> Mapping[str, tf.Variable]:
        return self._store_in_use().scalars

    def slot_names(self) -> list[str]:
        return sorted({name for store in self._stores.values() for w in store.weights for name in self.slots(w)})

    def slot(self, weight: Any, name: str) -> tf.Variable | None:
        return self.slots(weight).get(name)

    def slots(self, weight: Any) -> dict[str, tf.Variable]:
        """Return all of a weight's state, in the order of the names."""
        weight = _compat.unwrap(weight)
        return dict(sorted(pair for store in self._stores.values() for pair in store.saved_slots_of(weight).items()))

    def slots_by_name(self) -> dict[str, dict[str, tf.Variable]]:
        self.create_restored()
        return {name: self.slots(w) for name, w in named(self._store_in_use().weights).items() if self.slots(w)}

    def check_slot_name(self, name: str) -> None:
        """Refuse a name that neither the algorithms nor the step would give to a slot."""
        declared = restoring.slot_names(self.spec)
        if declared is None or name in (*declared, names.MASTER, names.AVERAGE, *names.ACCUMULATORS.values()):
            return
        known = sorted({*declared, *self.slot_names()})
        others = f"Its slots are {', '.join(known)}.{suggest(name, known)}" if known else "It keeps none."
        raise ValueError(f"{self.spec.label} has no slot {name!r}. {others}")

    def variables(self) -> list[tf.Variable]:
        self.create_restored()
        return self._store_in_use().variables()

    def metrics(self) -> dict[str, tf.Variable]:
        graph = _compat.root_graph()
        is_outside = graph is None or graph.version == 0
        step = next(reversed(self._steps.values())) if self._steps and is_outside and graph not in self._steps else None
        return dict((step or self.step()).counters.metrics)

    def averages(self, graph: tf.Graph | None, slot: str) -> list[tuple[tf.Variable, tf.Variable]]:
        """Return each weight that has this slot with it, in this graph if the optimizer is used there."""
        self.create_restored()
        store = self._stores[graph] if graph and graph in self._stores else self._store_in_use()
        return [(weight, store.slots_of(weight)[slot]) for weight in store.weights if slot in store.slots_of(weight)]

    def _store_in_use(self) -> Store:
        """Return the current graph's store, or, if that has no variables, the newest one."""
        if _compat.root_graph() in self._steps or not self._steps:
            return self.store()
        return self._stores[next(reversed(self._steps))]

    # Saving and restoring

    def notes(self) -> Notes:
        has_base_rate = names.BASE_RATE in self.scalars
        return Notes(self.spec.label, self.spec.options.learning_rate if has_base_rate else None, self.lends_averages)

    def plan(self, raw: Raw, weights: Mapping[Key, tf.Variable], policy: Policy) -> Plan:
        """Hold saved state against this optimizer. `weights` has the variable behind each of the file's keys."""
        step = self._steps.get(_compat.root_graph())
        with tf.init_scope():
            layout = restoring.layout_of(
                self.spec, self.store(), weights, step.windows.role_of if step else lambda _: None
            )
            return plan_restore(normalize(raw), layout, policy)

    def load(self, raw: Raw, weights: Mapping[Key, tf.Variable], policy: Policy, writer: Writer, fix: str) -> None:
        """Restore all of a saved state, or, if it does not fit, nothing. The error then ends with `fix`."""
        plan = self.plan(raw, weights, policy)
        if plan.problems:
            raise RestoreError(does_not_fit("The saved optimizer state", plan.problems, fix))
        self.store().apply(plan, weights, writer)

    def create_restored(self) -> None:
        """Give restored values their variables before the first update, so that they can be read or saved again."""
        if tf.executing_eagerly() and set(self._steps) <= {None} and not self.is_unused:
            self.create(self.store().waiting_weights(), accumulators=bool(self.store().restored_in_windows))

    # What `tf.train.Checkpoint` asks of a keeper

    def saved_variables(self) -> Mapping[str, tf.Variable]:
        self.create_restored()
        return self.scalars

    def saved_words(self) -> list[str]:
        return checkpoint.as_words(self.notes())

    def restore(self, saved: _compat.SavedObject, weights: Mapping[int, tf.Variable] | None) -> None:
        policy, own = Policy.WEIGHTS_ADDED if weights else Policy.RESUME, set(map(id, self.store().variables()))
        found: dict[Key, tf.Variable] = {
            number: weight
            for number, weight in (weights or saved.weights()).items()
            # A weight that is created after two restores is reached by the later one first.
            if self._restored_by.get(id(weight), saved.order) <= saved.order
            and id(weight) not in own
            and (number in saved.slots or variables.is_supported(weight))
        }
        self.load(checkpoint.read(saved), found, policy, checkpoint.RestoreWriter(saved), _WEIGHTS_ALONE)
        self._restored_by.update(dict.fromkeys(map(id, found.values()), saved.order))


def _refuse_statistics(weights: Sequence[tf.Variable]) -> None:
    """The batch norms of Graphcore's CNNs hand their statistics to their own optimizer as if they were gradients."""
    for name in map(name_of, weights):
        if name.rpartition("/")[2] in ("moving_mean", "moving_variance"):
            raise ConfigError(
                f"{name} has a gradient, and would be trained as a weight. Use a stock batch norm layer. If it is a "
                "weight after all, say what trains with var_list."
            )
