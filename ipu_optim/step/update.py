"""Applying gradients: weight decay, float32 copies, the optimizer itself, and the moving average."""

from __future__ import annotations

import warnings
from typing import Any, Callable, Sequence

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.errors import ConfigWarning
from ipu_optim.spec.options import Options
from ipu_optim.step import accumulation, averaging, clipping, fusion, variables
from ipu_optim.step.algorithm import Algorithm
from ipu_optim.step.rule import UpdateRule
from ipu_optim.step.store import Store
from ipu_optim.target import building_for_sdk

_MASTER = variables.MASTER_SUFFIX[1:]


class Update:
    """Traces the update once per set of weights, and calls that function from then on.

    An optimizer takes its rate as a tensor when it is built, and owns its state. Tracing it once is what
    lets any optimizer keep that state when the program around it is traced again.
    """

    def __init__(self, algorithm: Algorithm, options: Options, store: Store) -> None:
        self._algorithm, self._options, self._store = algorithm, options, store
        self._functions: dict[tuple[int, ...], Any] = {}
        self._first_optimizer: Any = None
        self._other_state: dict[str, tf.Variable] = {}
        self._weights: dict[int, tf.Variable] = {}
        if options.moving_average:
            self._averaged_steps = store._scalar("averaged_steps", dtype=tf.int32)

    @property
    def weights(self) -> list[tf.Variable]:
        return list(self._weights.values())

    def function_for(self, weights: Sequence[tf.Variable]) -> Any:
        """Return a concrete function of the rate, the factor that makes gradients true, and the float32 gradients.

        This creates the state if need be.
        """
        key = (building_for_sdk(), *map(id, weights))
        if key not in self._functions:
            self._weights.update(zip(key[1:], weights))
            self._check_exclusions()
            fuse = fusion.is_possible()

            def update(rate: tf.Tensor, factor: tf.Tensor, *gradients: tf.Tensor) -> tf.Tensor:
                self._trace(rate, factor, gradients, weights, fuse)
                return tf.constant(True)

            specs = [tf.TensorSpec(shape, tf.float32) for shape in ((), (), *(w.shape for w in weights))]
            self._functions[key] = tf.function(update, autograph=False).get_concrete_function(*specs)
        return self._functions[key]

    def _trace(
        self,
        rate: tf.Tensor,
        factor: tf.Tensor,
        gradients: Sequence[tf.Tensor],
        weights: Sequence[tf.Variable],
        fuse: bool,
    ) -> None:
        def true_gradient(gradient: tf.Tensor, weight: tf.Variable) -> tf.Tensor:
            return self._decayed(clipping.scale_and_clip(gradient, factor, self._options), weight)

        _compat.forget_variable_names()
        # Under a strategy, get_variable would give weights of one name the same state.
        unshared = tf.compat.v1.VariableScope(False, tf.compat.v1.get_variable_scope().name, use_resource=True)
        scope = tf.compat.v1.variable_scope(unshared, auxiliary_name_scope=False)
        with scope, variables.creating_state() as created, tf.variable_creator_scope(self._reusing_state()):
            optimizer = self._algorithm.build(rate, self._options)
            self._first_optimizer = self._first_optimizer or optimizer
            _compat.share_state(self._first_optimizer, optimizer)
            targets = [self._target(weight, isinstance(optimizer, UpdateRule)) for weight in weights]
            averages = self._averages(weights)
            prepare = fusion.deferred(optimizer, true_gradient) if fuse else true_gradient
            optimizer.apply_gradients([(prepare(g, t), t) for g, t in zip(gradients, targets)])
            for weight, target, constraint in zip(weights, targets, _compat.keras_constraints(weights)):
                if target is not weight:  # The optimizer applies only that of the variable that it updates.
                    constraint = constraint or weight.constraint
                if constraint:
                    target.assign(tf.cast(constraint(target.read_value()), target.dtype), read_value=False)
                if target is not weight:
                    weight.assign(tf.cast(target, weight.dtype), read_value=False)
            self._advance(averages, weights, targets)
        self._adopt(optimizer, weights, targets, created)

    def _check_exclusions(self) -> None:
        patterns, names = self._options.exclude_from_weight_decay, [variables.name_of(w) for w in self.weights]
        if patterns and not any(variables.matches(name, patterns) for name in names):
            some = ", ".join(names[:5])
            message = f"exclude_from_weight_decay: {list(patterns)} matches none of the weights, such as {some}."
            warnings.warn(message, ConfigWarning, stacklevel=2)

    def _reusing_state(self) -> Callable[..., tf.Variable]:
        """Return a creator that gives a later trace the variables that an optimizer made without `Optimizer`'s help."""
        known = dict(self._other_state)

        def creator(next_creator: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
            name = kwargs.get("name") or "variable"
            names = [key for key in known if key.rstrip("_") == name.rstrip("_")]
            return known.pop(names[0]) if names else next_creator(**kwargs)

        return creator

    def _target(self, weight: tf.Variable, computes_in_float32: bool) -> tf.Variable:
        """Return the variable that the optimizer updates: the weight, or a float32 copy of it."""
        keep = self._options.master_weights
        if weight.dtype == tf.float32 or (computes_in_float32 and not keep):
            return weight
        master = self._store._slot(weight, _MASTER)
        value = tf.cast(weight, tf.float32)
        if keep:  # The copy follows the weight wherever that was initialized, restored or assigned.
            value = tf.where(tf.equal(tf.cast(master, weight.dtype), weight), master, value)
        master.assign(value, read_value=False)
        return master

    def _decayed(self, gradient: tf.Tensor, weight: tf.Variable) -> tf.Tensor:
        decay, excluded = self._options.weight_decay, self._options.exclude_from_weight_decay
        if not decay or self._algorithm.decays or variables.matches(variables.name_of(weight), excluded):
            return gradient
        return gradient + decay * tf.cast(weight, tf.float32)

    def _averages(self, weights: Sequence[tf.Variable]) -> list[tf.Tensor]:
        """Read the moving averages before the update, since a weight's first value is where its own starts."""
        if not self._options.moving_average:
            return []
        return [averaging.current(self._store._slot(w, averaging.SLOT, averaging.UNSET), w) for w in weights]

    def _advance(
        self, averages: Sequence[tf.Tensor], weights: Sequence[tf.Variable], targets: Sequence[tf.Variable]
    ) -> None:
        if averages:
            share = 1 - self._options.moving_average.decay_at(self._averaged_steps)
            for average, weight, target in zip(averages, weights, targets):
                value = average + share * (tf.cast(target, tf.float32) - average)
                self._store._slot(weight, averaging.SLOT).assign(value, read_value=False)
            self._averaged_steps.assign_add(1, read_value=False)

    def _adopt(
        self,
        optimizer: Any,
        weights: Sequence[tf.Variable],
        targets: Sequence[tf.Variable],
        created: Sequence[tuple[str, tf.Variable]],
    ) -> None:
        """Put what the optimizer created in the store: slots under their weights, the rest by name."""
        slots = set()
        taken = {
            accumulation.SLOT: True,
            averaging.SLOT: self._options.moving_average,
            _MASTER: any(target is not weight for weight, target in zip(weights, targets)),
        }
        for name in optimizer.get_slot_names():
            if taken.get(name):
                raise ValueError(f"{self._algorithm.name} has a slot named {name!r}, as the step does. Rename it.")
            for weight, target in zip(weights, targets):
                slot = optimizer.get_slot(target, name)
                if slot is not None:
                    slots.add(id(self._store._keep_slot(weight, name, slot)))
        for name, variable in created:
            if id(variable) not in slots:
                while name in self._other_state or self._store._is_the_steps(name):
                    name += "_"
                self._other_state[name] = self._store._keep(name, variable)
