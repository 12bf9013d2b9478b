"""Describing an optimizer as the `Layout` that saved state is held against."""

from __future__ import annotations

import functools
from typing import Callable, Mapping

import numpy as np
import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.errors import ConfigError
from ipu_optim.spec.groups import Group
from ipu_optim.spec.specification import Spec
from ipu_optim.state import names, variables
from ipu_optim.state.layout import Layout, SlotLayout, WeightLayout, WindowRole
from ipu_optim.state.snapshot import Key, Values
from ipu_optim.state.store import Store
from ipu_optim.step import building, moving_average
from ipu_optim.step.grouping import group_of
from ipu_optim.step.kernels.rule import stored_as_asked
from ipu_optim.step.rule import formula_of

_Slots = Callable[[tf.Variable], "Mapping[str, SlotLayout] | None"]


def layout_of(
    spec: Spec, store: Store, restored: Mapping[Key, tf.Variable], role_of: Callable[[tf.Variable], WindowRole | None]
) -> Layout:
    options, declared = spec.options, functools.lru_cache(maxsize=None)(functools.partial(_declared, spec))
    weights, sharing = store.sharing(restored)

    def of_weight(weight: tf.Variable) -> WeightLayout:
        group = group_of(weight, options.groups)
        slots, scalars = declared(group)
        name, algorithm = variables.name_of(weight), spec.of(group).algorithm.name
        return WeightLayout(name, tuple(weight.shape), algorithm, slots(weight), scalars, bool(group), role_of(weight))

    return Layout(
        spec.algorithm.name,
        {key: of_weight(weight) for key, weight in weights.items()},
        list(restored),
        sharing,
        has_slots=bool(declared(None)[0](tf.TensorSpec([1, 1]))),
        accumulation_count=options.gradient_accumulation_count,
        gradient_dtype=options.gradient_dtype,
        counts_tokens=options.weighted,
        adapts_loss_scale=bool(options.dynamic_scale),
        average_slot=moving_average.slot_for(spec),
        takes_back_averages=names.AVERAGE_CHECKSUM in store.scalars,
        factory_rate=options.learning_rate if isinstance(options.learning_rate, float) else None,
    )


def slot_names(spec: Spec) -> set[str] | None:
    """Return what the algorithms keep for a vector or a large matrix, or None if that cannot be told."""
    weights = tf.TensorSpec([1]), tf.TensorSpec([2**12, 2**12])
    found = [_declared(spec, group)[0](weight) for group in (None, *spec.options.groups) for weight in weights]
    return None if None in found else {name for slots in found for name in slots or ()}


def _declared(spec: Spec, group: Group | None) -> tuple[_Slots, Values]:
    """Return an algorithm's slots for any weight, and its first scalars, without creating any of the real state."""
    spec = spec.of(group)
    with tf.Graph().as_default(), _compat.sole_variable_creator(lambda create, **kwargs: create(**kwargs)):
        try:
            optimizer = building.build(spec, tf.constant(1.0), dict.fromkeys(spec.changing, tf.constant(0.5)))
            if not building.is_rule(optimizer):
                return _tried_out(optimizer, is_grouped=bool(group))
        except ConfigError:
            raise
        except Exception:  # A user's builder may need the tensors of the program's graph.
            return (lambda weight: None), {}
    formula = stored_as_asked(formula_of(optimizer), spec)

    def slots(weight: tf.Variable) -> dict[str, SlotLayout]:
        return {
            name: SlotLayout(shape, np.dtype(formula.dtypes[name].as_numpy_dtype), name in formula.squares)
            for name, (shape, _) in formula.slots_for(weight).items()
        }

    return slots, {name: np.asarray(*first) for name, first in formula.initial_scalars().items()}


def _tried_out(optimizer: building.Optimizer, *, is_grouped: bool) -> tuple[_Slots, Values]:
    """A stock optimizer shows its state only by making it."""
    weight = tf.Variable([[0.0]])
    optimizer.apply_gradients([(tf.ones([1, 1]), weight)])
    slots = {name: optimizer.get_slot(weight, name) for name in optimizer.get_slot_names()}
    layouts = {
        name: SlotLayout(None, np.dtype(slot.dtype.base_dtype.as_numpy_dtype))
        for name, slot in slots.items()
        if slot is not None
    }
    shared = _compat.non_slot_variables(optimizer)
    if is_grouped and not building.updates_each_weight_alone(optimizer):  # They go by name, under the group's.
        shared = {}
    scalars = {name: tf.get_static_value(variable.initial_value) for name, variable in shared.items()}
    return (lambda weight: layouts), {name: np.asarray(value) for name, value in scalars.items() if value is not None}
