"""`OptimizerState`, which owns every variable of an optimizer. It has identity, where its `Spec` has only a value."""

from __future__ import annotations

import functools
import warnings
from typing import Any, Collection, Iterable, Mapping, Sequence

import tensorflow as tf

from ipu_optim import _compat, targets
from ipu_optim.errors import ConfigError, ConfigWarning
from ipu_optim.spec import rate
from ipu_optim.spec.specification import Spec
from ipu_optim.step import restoring, variables, windows
from ipu_optim.step.grouping import group_of
from ipu_optim.step.step import Step
from ipu_optim.step.store import PER_WEIGHT, Store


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
        self._store = Store(functools.partial(_compat.restore_by_name, owner))
        self._steps: dict[tf.Graph | None, Step] = {}
        self._trained: set[int] = set()
        _compat.watch_owners()  # Keras may have been imported by now, and the stages are still to come.

    # Making updates

    def step(self) -> Step:
        graph = _compat.root_graph()
        if graph not in self._steps:
            self._steps[graph] = Step(self.spec, self._store)
        return self._steps[graph]

    def begin_training(self, weights: Sequence[tf.Variable], idle: Sequence[tf.Variable]) -> None:
        """Take note that these weights have gradients now. The `idle` ones came with None."""
        self.step().grouping.check_patterns([*weights, *idle])
        if self.spec.options.var_list is None:
            _refuse_statistics([weight for weight in weights if id(weight) not in self._trained])
        self._check_rate_for_another_model(weights)
        self._store.release(weights)
        self.step().grouping.ages.settle(weights)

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

    def reset(self, session: Any) -> None:
        self._store.forget_waiting_values()
        if session:
            with session.graph.as_default():
                session.run([variable.initializer for variable in self._store.variables()])
        elif _compat.root_graph() is None and set(self._steps) <= {None}:
            variables.reset(self._store.variables())
        elif self._steps:
            raise ValueError("Variables in a graph have values only in a session. Pass one.")

    def change_spec(self, spec: Spec) -> bool:
        """Take other options, unless variables were made for the present ones. Returns whether that was done."""
        if not self._steps:
            self.spec = spec
        return not self._steps

    def create(self, weights: Sequence[tf.Variable], *, accumulators: bool) -> None:
        """Create the state that the first update of these weights would."""
        step = self.step()
        for weight in weights:
            variables.check_supported(weight)
        if weights:
            step.parts_for(weights, targets.current())
        if weights and accumulators and (self.spec.options.gradient_accumulation_count or 1) > 1:
            step.windows.create(weights)

    def scalar(self, name: str, value: float = 0, dtype: tf.DType = tf.float32) -> tf.Variable:
        """Return a scalar that an adapter keeps beside the step's, which is created if need be."""
        return self._store.scalar(name, value, dtype)

    # Reading

    @property
    def is_unused(self) -> bool:
        return not (self._steps or self._store.has_waiting_values)

    @property
    def scalars(self) -> Mapping[str, tf.Variable]:
        return self._store.scalars

    @property
    def algorithm_scalars(self) -> Mapping[str, tf.Variable]:
        """Those that the algorithm has made, such as `beta1_power`."""
        return {name: scalar for name, scalar in self.scalars.items() if not self._store.is_the_steps(name)}

    def slot_names(self) -> list[str]:
        return sorted({name for _, slots in self._store.saved_slots() for name in slots})

    def slot(self, weight: Any, name: str) -> tf.Variable | None:
        return self._store.saved_slot(_compat.unwrap(weight), name)

    def slots(self, weight: Any) -> dict[str, tf.Variable]:
        """Return all of a weight's state, in the order of the names."""
        found = {name: self.slot(weight, name) for name in sorted(self._store.slots_of(_compat.unwrap(weight)))}
        return {name: slot for name, slot in found.items() if slot is not None}

    def variables(self) -> list[tf.Variable]:
        self._complete()
        return self._store.variables()

    def metrics(self) -> dict[str, tf.Variable]:
        return dict(self._step_in_use().counters.metrics)

    def averages(self, graph: tf.Graph | None, slot: str) -> list[tuple[tf.Variable, tf.Variable]]:
        """Return each weight that has this slot with it, in this graph if the optimizer is used there."""
        self._complete()
        step = self._steps[graph] if graph and graph in self._steps else self._step_in_use()
        slots = [(weight, self._store.slots_of(weight)) for weight in step.grouping.weights]
        return [(weight, each[slot]) for weight, each in slots if slot in each]

    def _step_in_use(self) -> Step:
        """Return the current graph's step, or, when asked from outside the graph that was built, that one's."""
        graph = _compat.root_graph()
        outside = graph is None or graph.version == 0
        if graph not in self._steps and self._steps and outside:
            return next(reversed(self._steps.values()))
        return self.step()

    # Saving and restoring

    def resume(self, weight: tf.Variable, slots: Iterable[str]) -> None:
        """Say which slots a saved state has for a weight, before its values are loaded by any means.

        They show whether the weight has scalars or a window of its own, which its variables are then made to match.
        """
        step, slots = self.step(), list(slots)
        if is_late_in(slots) or is_founder_in(slots):
            step.grouping.ages.settle([weight], late=is_late_in(slots))
        for name in slots:
            step.windows.resume(weight, name)

    def start_apart(self, weights: Sequence[tf.Variable]) -> None:
        """Give these weights fresh scalars of their own, since the others will go on from a saved state."""
        self.step().grouping.ages.settle(weights, late=True)

    def has_age(self, weight: tf.Variable) -> bool:
        """Whether it is settled which scalars this weight takes."""
        return self.step().grouping.ages.is_settled(weight)

    def is_founder(self, weight: tf.Variable) -> bool:
        """Whether an update has been built in which this weight takes the algorithm's shared scalars."""
        return self.has_age(weight) and not self.step().grouping.ages.is_late(weight) and bool(self.algorithm_scalars)

    @property
    def label(self) -> str:
        return self.spec.label

    def saved_variables(self) -> Mapping[str, tf.Variable]:
        self._complete()
        return self.scalars

    def begin_restore(self, saved: _compat.SavedObject) -> None:
        slots = set().union(*saved.slots_by_weight.values())
        saved.refused = self.before_loading(saved, slots)
        self._store.clear_absent(
            saved, lambda name: restoring.may_be_absent(name) and name not in (*saved.names, *slots)
        )
        founders = sum(is_founder_in(slots - saved.refused) for slots in saved.slots_by_weight.values())
        if founders or any(is_late_in(slots - saved.refused) for slots in saved.slots_by_weight.values()):
            self.expect_founders(founders, f"Restore before the first update of {self.label} is built.")

    def before_loading(self, saved: _compat.SavedObject, slots: Collection[str]) -> set[str]:
        """Make way for a checkpoint that has these slots, and return the names that must not be loaded from it."""
        refused = restoring.unfit(self.spec, saved, slots)
        if tf.executing_eagerly() and None in self._steps and "applied_steps" not in refused:
            self._steps[None].windows.clear()
        return refused

    def expect_founders(self, count: int, fix: str) -> None:
        """Take note that the shared scalars which are about to be loaded belong to so many weights, and no others."""
        ages = self._step_in_use().grouping.ages
        ages.has_begun = True
        if self.algorithm_scalars and ages.founders > count:
            warn_of_inherited_age(fix)

    def restore(self, name: str, value: _compat.SavedValue, weight: Any = None) -> None:
        if weight is not None:
            weight, saved = _compat.unwrap(weight), value.origin
            if _compat.graph_of(weight) is _compat.root_graph():
                self.resume(weight, value.slots_beside - saved.refused)
            # A weight that has scalars of its own here, but shared them when it was saved, takes the shared values.
            for shared in set(saved.names) - saved.refused:
                own = shared + PER_WEIGHT
                is_due = own in self._store.slots_of(weight) or self._takes_over(shared, weight, value)
                if is_due and own not in value.slots_beside:
                    self._store.restore(own, value.sibling(shared), weight)
        self._store.restore(name, value, weight)

    def _takes_over(self, scalar: str, weight: tf.Variable, value: _compat.SavedValue) -> bool:
        """Whether a weight that shared this scalar of the algorithm is in a group now, and so will need its own."""
        is_grouped = group_of(weight, self.spec.options.groups) is not None
        return is_grouped and self.may_be_the_algorithms(scalar) and is_founder_in(value.slots_beside)

    def may_be_the_algorithms(self, scalar: str) -> bool:
        return not self._store.is_the_steps(scalar) and is_late_in([scalar + PER_WEIGHT])

    def former_names(self) -> Mapping[str, tuple[tf.Variable, str]]:
        """Return the weight and the slot behind each name that format 1 gave a slot under a mirrored strategy."""
        return self._store.former_names

    def _complete(self) -> None:
        """Give restored values their variables before the first update, so that they can be read or saved again."""
        if tf.executing_eagerly() and set(self._steps) <= {None} and self._store.has_waiting_values:
            carrier, waiting = self.step().carrier, self._store.waiting_slots()
            weights = {id(weight): weight for weight, _ in waiting if weight is not carrier}
            self.create(list(weights.values()), accumulators=any(name in windows.SLOTS.values() for _, name in waiting))


def _refuse_statistics(weights: Sequence[tf.Variable]) -> None:
    """The batch norms of Graphcore's CNNs hand their statistics to their own optimizer as if they were gradients."""
    for name in map(variables.name_of, weights):
        if name.rpartition("/")[2] in ("moving_mean", "moving_variance"):
            raise ConfigError(
                f"{name} has a gradient, and would be trained as a weight. Use a stock batch norm layer. If it is a "
                "weight after all, say what trains with var_list."
            )


def is_late_in(slots: Collection[str]) -> bool:
    """Tell from the names of a weight's saved slots whether it has the algorithm's scalars for itself."""
    return any(name.endswith(PER_WEIGHT) and name not in windows.BOOKKEEPING for name in slots)


def is_founder_in(slots: Collection[str]) -> bool:
    return bool(restoring.algorithm_slots(slots)) and not is_late_in(slots)


def warn_of_inherited_age(fix: str) -> None:
    message = (
        "Some weights have no optimizer state in the checkpoint, or started later than the others. The update that "
        f"is built already gives them the others' bias correction, so their first steps may be too large. {fix}"
    )
    warnings.warn(message, ConfigWarning, stacklevel=3)
