"""Applying gradients: weight decay, float32 copies, the optimizer itself, and the moving average."""

from __future__ import annotations

import functools
from typing import Any, Callable, Mapping, Sequence

import tensorflow as tf

from ipu_optim import _compat, schema
from ipu_optim.errors import ConfigError
from ipu_optim.spec.specification import Spec
from ipu_optim.step import building, clipping, master_weights, moving_average, rule, variables, windows
from ipu_optim.step.ages import Ages
from ipu_optim.step.decay import Decay
from ipu_optim.step.rule import UpdateRule
from ipu_optim.step.store import Store
from ipu_optim.targets import Target

MASTER = variables.MASTER_SUFFIX[1:]


class Update:
    """Traces the update of one group, or of the rest, once per set of weights, and calls that function from then on.

    An optimizer takes its rate as a tensor when it is built, and owns its state. Tracing it once is what
    lets any optimizer keep that state when the program around it is traced again.
    """

    def __init__(self, spec: Spec, store: Store, ages: Ages, averaged_steps: tf.Variable | None, prefix: str) -> None:
        """`prefix` sets a group's state apart, where that is not kept per weight."""
        self._spec, self._options, self._store = spec, spec.options, store
        self._ages, self._averaged_steps, self._prefix = ages, averaged_steps, prefix
        self._functions: dict[tuple[Any, ...], Any] = {}
        self._first_optimizer: Any = None
        self._first_weights: set[int] = set()
        self._other_state: dict[str, tf.Variable] = {}
        self._with_master: set[int] = set()

    def function_for(self, weights: Sequence[tf.Variable], target: Target, *, scales: bool) -> Any:
        """Return a concrete function of the rate, a factor, the options that change, and the gradients.

        The factor makes the gradients true. Unless it `scales`, the function takes it for 1. This creates the state
        if need be.
        """
        late = [weight for weight in weights if self._ages.is_late(weight)]
        self._with_master.update(id(weight) for weight in weights if self._needs_master(weight, target))
        masters = frozenset(self._with_master.intersection(map(id, weights)))
        key = (type(target), scales, tuple(map(id, weights)), tuple(map(id, late)), masters)
        if key not in self._functions:
            self._ages.settle(late)
            self._first_weights = self._first_weights or set(map(id, weights))
            names = list(self._spec.changing)

            def update(rate: tf.Tensor, factor: tf.Tensor, *values: tf.Tensor) -> tf.Tensor:
                changing, gradients = dict(zip(names, values)), values[len(names) :]
                with building.needing_numbers(self._spec):
                    self._trace(rate, factor if scales else None, changing, gradients, weights, target)
                return tf.constant(True)

            specs = [tf.TensorSpec([])] * (2 + len(names))
            specs += [tf.TensorSpec(weight.shape, self._options.gradient_dtype) for weight in weights]
            self._functions[key] = tf.function(update, autograph=False).get_concrete_function(*specs)
        return self._functions[key]

    def _trace(
        self,
        rate: tf.Tensor,
        factor: tf.Tensor | None,
        changing: Mapping[str, tf.Tensor],
        gradients: Sequence[tf.Tensor],
        weights: Sequence[tf.Variable],
        target: Target,
    ) -> None:
        decay = Decay(self._spec, rate, changing)
        another = functools.partial(self._optimizer, rate, changing, target)

        def true_gradient(gradient: tf.Tensor, weight: tf.Variable) -> tf.Tensor:
            return decay.added_to(clipping.scale_and_clip(gradient, factor, self._options), weight)

        _compat.forget_variable_names()
        # Under a strategy, get_variable would give weights of one name the same state.
        unshared = tf.compat.v1.VariableScope(False, tf.compat.v1.get_variable_scope().name, use_resource=True)
        scope = tf.compat.v1.variable_scope(unshared, auxiliary_name_scope=False)
        with scope, variables.creating_state() as created, tf.variable_creator_scope(self._reusing_state()):
            optimizer = another()
            copies = [self._updated_copy(weight, isinstance(optimizer, UpdateRule)) for weight in weights]
            averages = self._averages(weights)
            for each, positions in self._by_age(optimizer, weights, another):
                pairs = [(true_gradient(gradients[i], copies[i]), copies[i]) for i in positions]
                decay.decouple(each, [copy for _, copy in pairs])
                each.apply_gradients(pairs)
            for weight, copy, constraint in zip(weights, copies, _compat.keras_constraints(weights)):
                if copy is not weight:  # The optimizer applies only that of the variable that it updates.
                    constraint = constraint or weight.constraint
                if constraint:
                    copy.assign(tf.cast(constraint(copy.read_value()), copy.dtype), read_value=False)
                if copy is not weight:
                    master_weights.store(copy, weight, target, lasting=id(weight) in self._with_master)
            self._advance(averages, weights, copies)
            # Still with any strategy hidden, under which an optimizer would look its slots up by other keys.
            self._adopt(optimizer, weights, copies, created)
        # A group has such state to itself, so only those who join the group later are too young for it.
        young = set(map(id, weights)) - self._first_weights if self._prefix else any(map(self._ages.is_late, weights))
        if young and not building.updates_each_weight_alone(optimizer):
            self._refuse_shared_scalars()

    def _refuse_shared_scalars(self) -> None:
        shared = [name for name, variable in self._other_state.items() if not variable.shape.rank and "/" not in name]
        if shared:
            raise ConfigError(
                f"{self._spec.algorithm.name} overrides apply_gradients, so weights that join it later cannot get "
                f"their own {', '.join(shared)}, and their first steps would be too large. Give them another function."
            )

    def _needs_master(self, weight: tf.Variable, target: Target) -> bool:
        if weight.dtype == tf.float32 or self._options.master_weights is not None:
            return weight.dtype != tf.float32 and bool(self._options.master_weights)
        return weight.dtype != tf.float16 or not target.rounds_stochastically()

    def check_state_dtypes(self) -> None:
        """Refuse to train with state that 16 bits cannot hold. Loading such state is no fault, so this is apart."""
        unfit = rule.unfit_slots(self._first_optimizer) if isinstance(self._first_optimizer, UpdateRule) else {}
        for slot, (dtype, reason) in unfit.items():
            problem = f"{self._spec.algorithm.name} cannot keep {slot} in {dtype}: {reason}"
            schema.refuse("state_dtype", self._options.state_dtype, problem)

    def _optimizer(self, rate: tf.Tensor, changing: Mapping[str, tf.Tensor], target: Target) -> building.Optimizer:
        optimizer = building.build(
            self._spec, rate, changing, target, self._store.scalar("applied_steps", dtype=tf.int32)
        )
        self._first_optimizer = self._first_optimizer or optimizer
        _compat.share_state(self._first_optimizer, optimizer)
        return optimizer

    def _by_age(
        self, shared: building.Optimizer, weights: Sequence[tf.Variable], another: Callable[[], building.Optimizer]
    ) -> list[tuple[building.Optimizer, list[int]]]:
        """Return optimizers with the positions of their weights: one for the founders, and one for each latecomer."""
        ages = rule.has_scalars(shared) if isinstance(shared, UpdateRule) else True
        splits = ages and building.updates_each_weight_alone(shared)
        late = [i for i, weight in enumerate(weights) if splits and self._ages.is_late(weight)]
        founders = sorted(set(range(len(weights))) - set(late))
        groups = [(shared, founders)] if founders else []
        for position in late:
            groups.append((another(), [position]))
            _compat.replace_scalars(groups[-1][0], functools.partial(self._own_scalar, weights[position]))
        return groups

    def _own_scalar(self, weight: tf.Variable, name: str, initial: Any) -> tf.Variable:
        value = tf.convert_to_tensor(initial() if callable(initial) else initial)
        return self._store.own_scalar(weight, name, tf.get_static_value(value), value.dtype)

    def _reusing_state(self) -> Callable[..., tf.Variable]:
        """Return a creator that gives a later trace the variables that an optimizer made without `Optimizer`'s help."""
        known = dict(self._other_state)

        def creator(next_creator: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
            name = kwargs.get("name") or "variable"
            names = [key for key in known if key.rstrip("_") == name.rstrip("_")]
            return known.pop(names[0]) if names else next_creator(**kwargs)

        return creator

    def _updated_copy(self, weight: tf.Variable, computes_in_float32: bool) -> tf.Variable:
        """Return the variable that the optimizer updates: the weight, or a float32 copy of it."""
        keep = id(weight) in self._with_master
        if weight.dtype == tf.float32 or (computes_in_float32 and not keep):
            return weight
        master = self._store.slot(weight, MASTER)
        master.assign(master_weights.current(master, weight) if keep else tf.cast(weight, tf.float32), read_value=False)
        return master

    def _averages(self, weights: Sequence[tf.Variable]) -> list[tf.Tensor]:
        """Read the moving averages before the update, since a weight's first value is where its own starts."""
        if not self._options.moving_average:
            return []
        return [
            moving_average.current(self._store.slot(w, moving_average.SLOT, moving_average.UNSET), w) for w in weights
        ]

    def _advance(
        self, averages: Sequence[tf.Tensor], weights: Sequence[tf.Variable], copies: Sequence[tf.Variable]
    ) -> None:
        if averages:
            share = 1 - self._options.moving_average.decay_at(self._averaged_steps)
            for average, weight, copy in zip(averages, weights, copies):
                value = average + share * (tf.cast(copy, tf.float32) - average)
                self._store.slot(weight, moving_average.SLOT).assign(value, read_value=False)

    def _adopt(
        self,
        optimizer: Any,
        weights: Sequence[tf.Variable],
        copies: Sequence[tf.Variable],
        created: Sequence[tuple[str, tf.Variable]],
    ) -> None:
        """Put what the optimizer created in the store: slots under their weights, the rest by name."""
        slots = {}
        taken = {
            **dict.fromkeys(windows.SLOTS.values(), True),
            moving_average.SLOT: self._options.moving_average,
            MASTER: any(copy is not weight for weight, copy in zip(weights, copies)),
        }
        for name in optimizer.get_slot_names():
            if taken.get(name):
                raise ValueError(f"{self._spec.algorithm.name} has a slot named {name!r}, as the step does. Rename it.")
            for weight, copy in zip(weights, copies):
                slot = optimizer.get_slot(copy, name)
                if slot is not None:
                    self._store.adopt_slot(weight, name, slot)
                    slots[id(slot)] = weight, name
        for weight, copy in zip(weights, copies):
            if copy is not weight and isinstance(optimizer, UpdateRule):
                self._store.allow_absent_master(weight, MASTER, optimizer.get_slot_names())
        for name, variable in created:
            if id(variable) in slots:
                self._store.note_former_name(name, *slots[id(variable)])
            else:
                while name in self._other_state or self._store.is_the_steps(name):
                    name += "_"
                self._other_state[name] = self._store.adopt(self._prefix + name, variable)
