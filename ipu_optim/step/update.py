"""Applying gradients: weight decay, float32 copies, the algorithm itself, constraints, and the moving average."""

from __future__ import annotations

import functools
from typing import Any, Hashable, Mapping, Sequence

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.spec.specification import Spec
from ipu_optim.state import names, variables
from ipu_optim.state.cohorts import Cohort
from ipu_optim.state.store import Store
from ipu_optim.step import building, clipping, master_weights, moving_average
from ipu_optim.step.decay import Decay
from ipu_optim.step.kernels.base import Batch, Item, Kernel
from ipu_optim.step.kernels.rule import RuleKernel
from ipu_optim.step.kernels.stock import StockKernel
from ipu_optim.targets import Target


class Update:
    """Traces the update of one group, or of the rest, once per set of weights, and calls that function from then on.

    That lets a stock optimizer keep its state when the program around it is traced again.
    """

    def __init__(self, spec: Spec, store: Store, averaged_steps: tf.Variable | None, group_name: str | None) -> None:
        self._spec, self._options, self._store = spec, spec.options, store
        self._averaged_steps, self._group_name = averaged_steps, group_name
        self._functions: dict[Hashable, Any] = {}
        self._kernel: Kernel | None = None
        self._with_master: set[int] = set()

    def function_for(
        self, weights: Sequence[tf.Variable], idle: Sequence[tf.Variable], target: Target, *, scales: bool
    ) -> Any:
        """Return a concrete function of the rate, a factor, the options that change, and the gradients.

        The factor makes the gradients true. Unless it `scales`, the function takes it for 1. This creates the state
        if need be. The `idle` weights have no gradient yet, so it is not known when they will begin to train.
        """
        cohorts = self._store.cohorts.form(weights, in_group=self._group_name is not None, apart=idle)
        self._with_master.update(id(weight) for weight in weights if self._needs_master(weight, target))
        masters = frozenset(self._with_master.intersection(map(id, weights)))
        key = (type(target), scales, tuple(map(id, weights)), tuple(cohorts), masters)
        if key not in self._functions:
            option_names = list(self._spec.changing)

            def update(rate: tf.Tensor, factor: tf.Tensor, *values: tf.Tensor) -> tf.Tensor:
                scheduled, gradients = dict(zip(option_names, values)), values[len(option_names) :]
                with building.needing_numbers(self._spec), _compat.fresh_variable_names(), variables.creating_state():
                    self._trace(rate, factor if scales else None, scheduled, gradients, weights, cohorts, target)
                return tf.constant(True)

            specs = [tf.TensorSpec([])] * (2 + len(option_names))
            specs += [tf.TensorSpec(weight.shape, self._options.gradient_dtype) for weight in weights]
            self._functions[key] = tf.function(update, autograph=False).get_concrete_function(*specs)
        return self._functions[key]

    def check_sharding(self, sharded_from: int | None) -> None:
        if self._kernel:
            self._kernel.check_sharding(sharded_from)

    def _trace(
        self,
        rate: tf.Tensor,
        factor: tf.Tensor | None,
        scheduled: Mapping[str, tf.Tensor],
        gradients: Sequence[tf.Tensor],
        weights: Sequence[tf.Variable],
        cohorts: Sequence[Cohort],
        target: Target,
    ) -> None:
        build, decay = (
            functools.partial(building.build, self._spec, rate, scheduled),
            Decay(self._spec, rate, scheduled),
        )
        built = [build()]
        kernel = self._kernel = self._kernel or self._kernel_for(built[0])
        copies = [self._updated_copy(weight, kernel) for weight in weights]
        averages = self._averages(weights)
        items: dict[Cohort, list[Item]] = {}
        for weight, copy, gradient, cohort in zip(weights, copies, gradients, cohorts):
            true_gradient = decay.added_to(clipping.scale_and_clip(gradient, factor, self._options), copy)
            items.setdefault(cohort, []).append(Item(weight, copy, true_gradient))
        in_order = sorted(
            items, key=lambda cohort: not cohort.is_first
        )  # A Saver's entries for the others refer to it.
        batches = [Batch(items[cohort], functools.partial(self._store.cohort_scalar, cohort)) for cohort in in_order]
        kernel.trace(lambda: built.pop() if built else build(), batches, decay, target)
        self._check_slot_names(kernel, has_copies=any(copy is not weight for weight, copy in zip(weights, copies)))
        for weight, copy, constraint in zip(weights, copies, _compat.keras_constraints(weights)):
            if copy is not weight or not kernel.applies_constraints:
                constraint = constraint or weight.constraint
            if constraint:
                copy.assign(tf.cast(constraint(copy.read_value()), copy.dtype), read_value=False)
            if copy is not weight:
                master_weights.store(copy, weight, target, lasting=id(weight) in self._with_master)
        self._advance(averages, weights, copies)

    def _kernel_for(self, optimizer: building.Optimizer) -> Kernel:
        if building.is_rule(optimizer):
            return RuleKernel(self._spec, self._store)
        return StockKernel(self._spec, self._store, f"{self._group_name}/" if self._group_name else "")

    def _check_slot_names(self, kernel: Kernel, *, has_copies: bool) -> None:
        taken = [*names.ACCUMULATORS.values(), *[names.AVERAGE] * bool(self._options.moving_average)]
        for name in set(kernel.slot_names()) & {*taken, *[names.MASTER] * has_copies}:
            raise ValueError(f"{self._spec.algorithm.name} has a slot named {name!r}, as the step does. Rename it.")

    def _needs_master(self, weight: tf.Variable, target: Target) -> bool:
        if weight.dtype == tf.float32 or self._options.master_weights is not None:
            return weight.dtype != tf.float32 and bool(self._options.master_weights)
        return weight.dtype != tf.float16 or not target.rounds_stochastically()

    def _updated_copy(self, weight: tf.Variable, kernel: Kernel) -> tf.Variable:
        """Return the variable that the algorithm updates: the weight, or a float32 copy of it."""
        keep = id(weight) in self._with_master
        if weight.dtype == tf.float32 or not (keep or kernel.needs_float32_weights):
            return weight
        master = self._store.slot(weight, names.MASTER)
        master.assign(master_weights.current(master, weight) if keep else tf.cast(weight, tf.float32), read_value=False)
        return master

    def _averages(self, weights: Sequence[tf.Variable]) -> list[tf.Tensor]:
        """Read the moving averages before the update, since a weight's first value is where its own starts."""
        if not self._options.moving_average:
            return []
        return [moving_average.current(self._store.slot(w, names.AVERAGE, moving_average.UNSET), w) for w in weights]

    def _advance(
        self, averages: Sequence[tf.Tensor], weights: Sequence[tf.Variable], copies: Sequence[tf.Variable]
    ) -> None:
        if averages:
            share = 1 - self._options.moving_average.decay_at(self._averaged_steps)
            for average, weight, copy in zip(averages, weights, copies):
                value = average + share * (tf.cast(copy, tf.float32) - average)
                self._store.slot(weight, names.AVERAGE).assign(value, read_value=False)
