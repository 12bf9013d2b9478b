"""Which of the variables that only the weight update uses belong to which weight."""

from __future__ import annotations

import collections
import itertools
from typing import Any, NamedTuple

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.cpu.hooks import Traced


class Piece(NamedTuple):
    shape: tf.TensorShape
    dtype: tf.DType
    name: str
    """That of its slot, if the optimizer tells."""


def by_weight(traced: Traced) -> dict[int, list[Piece]]:
    """Return each weight's state, by the id of the weight's handle. Counters and other shared scalars are left out.

    An optimizer that has slots is asked. Other state is dealt out in turn to the weights of its shape.
    """
    if traced.update is None:
        return {}
    weights = [_compat.unwrap(variable) for _, variable in traced.gradients]
    in_stages = {
        id(_outermost(x)) for stage in traced.stages for op in stage.ops for x in op.inputs if x.dtype == tf.resource
    }
    handles = [_outermost(x) for x in _compat.captured(traced.update) if x.dtype == tf.resource]
    specs = {id(handle): _compat.variable_spec(handle) for handle in handles if id(handle) not in in_stages}
    found: dict[int, list[Piece]] = collections.defaultdict(list)
    for weight in weights:
        specs.pop(id(weight.handle), None)
        for name, slot in _slots(traced.result.opt, weight).items():
            if specs.pop(id(slot.handle), None) is not None:
                found[id(weight.handle)].append(Piece(slot.shape, slot.dtype, name))
    has_slots, by_shape = bool(found), collections.defaultdict(list)
    for weight in weights:
        by_shape[_dims(weight)].append(weight)
    turns = {shape: itertools.cycle(alike) for shape, alike in by_shape.items() if shape or not has_slots}
    for spec in specs.values():
        if spec is not None and spec.dtype.is_floating and spec.shape.rank is not None and _dims(spec) in turns:
            found[id(next(turns[_dims(spec)]).handle)].append(Piece(spec.shape, spec.dtype, ""))
    return found


def _dims(value: Any) -> tuple[int, ...]:
    return tuple(value.shape.as_list())


def _slots(optimizer: Any, weight: tf.Variable) -> dict[str, tf.Variable]:
    for wrapped in ("_opt", "_optimizer", "optimizer_function"):  # Graphcore's wrappers, Keras's, and ours for Keras.
        if getattr(optimizer, wrapped, None) is not None:
            return _slots(getattr(optimizer, wrapped), weight)
    names = (
        optimizer._state.slot_names() if hasattr(optimizer, "_state") else getattr(optimizer, "get_slot_names", list)()
    )
    slots = {}
    for name in names:
        try:
            slots[name] = optimizer.get_slot(weight, name)
        except KeyError:  # Keras 2 raises where version 1 returns None.
            continue
    return {name: slot for name, slot in slots.items() if slot is not None}


def _outermost(handle: tf.Tensor) -> tf.Tensor:
    """Follow a captured handle out of the functions around it."""
    while not _compat.is_eager_tensor(handle) and handle.graph.building_function:
        pairs = zip(_compat.placeholders(handle.graph), _compat.captured(handle.graph))
        outer = next((outer for inner, outer in pairs if inner is handle), None)
        if outer is None:
            break
        handle = outer
    return handle
