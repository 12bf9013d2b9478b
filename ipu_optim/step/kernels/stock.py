"""Running any version 1 optimizer. It declares nothing, so its state is found by watching variables being made."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf

from ipu_optim import _compat, schema
from ipu_optim.errors import ConfigError
from ipu_optim.spec.specification import Spec
from ipu_optim.state import variables
from ipu_optim.state.cohorts import Cohort
from ipu_optim.state.store import Store
from ipu_optim.step.building import Optimizer, updates_each_weight_alone
from ipu_optim.step.decay import Decay
from ipu_optim.step.kernels.base import Batch, Item
from ipu_optim.targets import Target


class StockKernel:
    needs_float32_weights = True
    applies_constraints = True

    def __init__(self, spec: Spec, store: Store, prefix: str) -> None:
        """`prefix` sets a group's state apart, where that is not kept per weight."""
        self._spec, self._store, self._prefix = spec, store, prefix
        self._first_optimizer: Optimizer | None = None
        self._cohorts: set[Cohort] = set()
        self._other_state: list[tf.Variable] = []

    def trace(self, build: Callable[[], Optimizer], batches: Sequence[Batch], decay: Decay, target: Target) -> None:
        every = [item for batch in batches for item in batch.items]
        cohorts = [self._store.cohorts.placed(batch.items[0].weight) for batch in batches]
        self._cohorts.update(cohorts)
        with variables.creating_state() as created, tf.variable_creator_scope(self._reusing_state()):
            optimizer = self._prepared(build(), target)
            if updates_each_weight_alone(optimizer):
                for batch, cohort in zip(batches, cohorts):
                    each = optimizer if cohort.is_first else _with_scalars_of(batch, self._prepared(build(), target))
                    self._apply(each, batch.items, decay)
                    self._adopt(optimizer, batch.items, created)
            else:
                self._apply(optimizer, every, decay)
                self._adopt(optimizer, every, created)
                self._refuse_scalars_of_several_cohorts()

    def _apply(self, optimizer: Optimizer, items: Sequence[Item], decay: Decay) -> None:
        decay.shrink([item.updated for item in items])
        optimizer.apply_gradients([(item.gradient, item.updated) for item in items])

    def _prepared(self, optimizer: Optimizer, target: Target) -> Optimizer:
        """An optimizer takes its rate when it is built, so each trace has a new one. All use the first one's state."""
        name, options = self._spec.algorithm.name, self._spec.options
        fix = "Write it as an ipu_optim.UpdateRule, or remove this option."
        # Its kernels work on variables in place, and compiled code cannot create float32 ones for the moment.
        if set(tf.nest.flatten(options.state_dtype)) - {"float32"}:
            problem = f"{name} computes in the dtype of its state, and 16 bits are too few for that. {fix}"
            schema.refuse("state_dtype", options.state_dtype, problem)
        if options.outline_updates:
            if not updates_each_weight_alone(optimizer):
                problem = f"{name} overrides apply_gradients, so it has no update per weight. {fix}"
                schema.refuse("outline_updates", True, problem)
            _compat.wrap_weight_update(optimizer, lambda apply: _outlined(apply, target))
        if type(optimizer).compute_gradients.__qualname__.split(".")[0] not in ("Optimizer", "IpuOptimizer"):
            raise ConfigError(
                f"{name} overrides compute_gradients, which the step never calls. Move its work to apply_gradients, or "
                "use the options clip_norm, clip_tensor_norm and clip_value.",
                key="optimizer",
            )
        self._first_optimizer = self._first_optimizer or optimizer
        _compat.share_state(self._first_optimizer, optimizer)
        return optimizer

    def _reusing_state(self) -> Callable[..., tf.Variable]:
        """Return a creator that gives a later trace the variables that an optimizer made without `Optimizer`'s help."""
        unused = list(self._other_state)

        def creator(next_creator: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
            name = kwargs.get("name") or "variable"
            known = [number for number, each in enumerate(unused) if variables.creation_name(each) == name]
            return unused.pop(known[0]) if known else next_creator(**kwargs)

        return creator

    def _adopt(self, optimizer: Optimizer, items: Sequence[Item], created: list[tf.Variable]) -> None:
        """Put what the optimizer has created in the store: slots under their weights, the rest by name.

        That must happen while any strategy is hidden, under which an optimizer looks its slots up by other keys.
        """
        new = {id(variable): variable for variable in created}
        created.clear()
        for item in items:
            for name in optimizer.get_slot_names():
                slot = optimizer.get_slot(item.updated, name)
                if new.pop(id(slot), None) is not None:
                    self._store.add_slot(item.weight, name, slot)
        for variable in new.values():
            name = variables.creation_name(variable)
            if "/" in name:  # It is named after its weight, whose group may change. Earlier releases added the prefix.
                self._store.add_algorithms_variable(name, variable, formerly=self._prefix + name)
            else:
                first = self._store.cohorts.first if _is_scalar(variable) and not self._prefix else None
                self._store.add_algorithms_variable(self._prefix + name, variable, first)
            self._other_state.append(variable)

    def _refuse_scalars_of_several_cohorts(self) -> None:
        shared = [variables.creation_name(variable) for variable in self._other_state if _is_scalar(variable)]
        if shared and (len(self._cohorts) > 1 if self._prefix else self._cohorts != {self._store.cohorts.first}):
            raise ConfigError(
                f"{self._spec.algorithm.name} overrides apply_gradients, so weights that join it later cannot get "
                f"their own {', '.join(shared)}, and their first steps would be too large. Give them another function."
            )

    def slot_names(self) -> Sequence[str]:
        return list(self._first_optimizer.get_slot_names()) if self._first_optimizer else []

    def check_sharding(self, sharded_from: int | None) -> None:
        """It declares no limits."""


def _with_scalars_of(batch: Batch, optimizer: Optimizer) -> Optimizer:
    def scalar(name: str, initial: Any) -> tf.Variable:
        value = tf.convert_to_tensor(initial() if callable(initial) else initial)
        return batch.scalar(name, tf.get_static_value(value), value.dtype)

    _compat.replace_scalars(optimizer, scalar)
    return optimizer


def _is_scalar(variable: tf.Variable) -> bool:
    """Whether it serves all weights. State that an optimizer keeps for one weight is named after that."""
    return not variable.shape.rank and "/" not in variables.creation_name(variable)


def _outlined(apply: _compat.WeightUpdate, target: Target) -> _compat.WeightUpdate:
    def apply_outlined(grad: tf.Tensor, handle: tf.Variable) -> tf.Operation:
        def update(gradient: tf.Tensor) -> tf.Tensor:
            with tf.control_dependencies([apply(gradient, handle)]):
                return tf.identity(True)

        return tf.group(target.outlined(update)(grad))

    return apply_outlined
