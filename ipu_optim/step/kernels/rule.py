"""Running an `UpdateRule` on the state that it declares."""

from __future__ import annotations

import math
import warnings
from typing import Any, Callable, Sequence

import tensorflow as tf

from ipu_optim import _compat, schema
from ipu_optim.device.numbers import FLOAT_TYPES
from ipu_optim.errors import ConfigError, ConfigWarning, suggest
from ipu_optim.spec.specification import Spec
from ipu_optim.state import names
from ipu_optim.state.store import Store
from ipu_optim.step import narrowing
from ipu_optim.step.decay import Decay
from ipu_optim.step.kernels.base import Batch, Item
from ipu_optim.step.rule import Formula, formula_of
from ipu_optim.targets import Target


def stored_as_asked(formula: Formula, spec: Spec, *, warns: bool = False) -> Formula:
    """Return the formula with the dtypes that `state_dtype` gives its slots, unless 16 bits would spoil one."""
    slots, chosen = formula.slots, spec.options.state_dtype
    usual, named = (chosen, {}) if isinstance(chosen, str) else ("float32", chosen)
    for name in set(named) - set(slots):
        problem = f"{spec.algorithm.name} has no such slot (it has {', '.join(slots) or 'none'}).{suggest(name, slots)}"
        schema.refuse(f"state_dtype.{name}", named[name], problem)
    asked = {name: named.get(name) or slot.dtype or usual for name, slot in slots.items()}
    unfit = {name: formula.unfit[name, dtype] for name, dtype in asked.items() if (name, dtype) in formula.unfit}
    for name, reason in unfit.items() if warns else ():
        message = f"state_dtype: {spec.algorithm.name} keeps {name} in float32, and not in {asked[name]}: {reason}"
        warnings.warn(message, ConfigWarning, stacklevel=2)
    return formula._replace(dtypes={n: tf.float32 if n in unfit else tf.as_dtype(dtype) for n, dtype in asked.items()})


class RuleKernel:
    needs_float32_weights = False
    applies_constraints = False

    def __init__(self, spec: Spec, store: Store) -> None:
        self._spec, self._store = spec, store
        self._slot_names: dict[str, None] = {}
        self._unshardable: set[tuple[int, str]] = set()
        """The bytes of each such slot, and the reason."""

    def trace(self, build: Callable[[], Any], batches: Sequence[Batch], decay: Decay, target: Target) -> None:
        formula = decay.within(stored_as_asked(formula_of(build()), self._spec, warns=True))
        dtypes = {dtype.name for dtype in formula.dtypes.values()}
        for dtype in dtypes - set(FLOAT_TYPES) if target.is_ipu else ():
            schema.refuse("state_dtype", dtype, "an IPU has no such type. Use float16 or float32.")
        outline = target.outlined if self._spec.options.outline_updates else None
        dither = (
            narrowing.dither_at(self._store.scalars["applied_steps"].read_value()) if dtypes - {"float32"} else None
        )
        for batch in batches:
            variables = {
                name: batch.scalar(name, initial, tf.as_dtype(dtype))
                for name, (initial, dtype) in formula.initial_scalars().items()
            }
            scalars = {name: variable.read_value() for name, variable in variables.items()}
            for item in batch.items:
                slots = self._slots(formula, item)
                with _compat.colocated(item.updated):
                    formula.apply(item.updated, item.gradient, slots, scalars, dither, outline)
            formula.advance(variables, scalars)

    def _slots(self, formula: Formula, item: Item) -> dict[str, tf.Variable | None]:
        store = self._store
        for name, (shape, initial) in formula.slots_for(item.weight).items():
            dtype = formula.dtypes[name]
            self._slot_names[name] = None
            if name in formula.unshardable:
                self._unshardable.add((math.prod(shape) * dtype.size, formula.unshardable[name]))
            if name not in store.slots_of(item.weight):
                store.add_slot(
                    item.weight, name, _compat.create_slot(item.updated, formula.name, initial, shape, dtype)
                )
        slots = store.slots_of(item.weight)
        if item.updated is not item.weight:
            store.for_savers.add_master(slots, formula.slots, store.scalars[names.LOSS_SCALE])
        return {name: slots.get(name) for name in formula.slots}

    def slot_names(self) -> Sequence[str]:
        return list(self._slot_names)

    def check_sharding(self, sharded_from: int | None) -> None:
        for size, reason in sorted(self._unshardable):
            if sharded_from is not None and size >= sharded_from:
                raise ConfigError(
                    f"With replicated_optimizer_state_sharding, Graphcore's compiler would end the process on "
                    f"{self._spec.algorithm.name}: {reason} Or leave the sharding out."
                )
