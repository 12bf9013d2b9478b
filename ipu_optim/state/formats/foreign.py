"""Checkpoints of any program, by `Saver` or `tf.train.Checkpoint`, with the momentum or Adam of TensorFlow or Keras."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np

from ipu_optim.state import names
from ipu_optim.state.snapshot import Key, Raw, Value, Values

_SAVER_SLOTS = {"Momentum": "momentum", "Adam": "m", "Adam_1": "v", "Adam_2": "vhat"}
_SAVER_SLOTS.update({name.replace("Adam", "AdamW"): slot for name, slot in _SAVER_SLOTS.items()})
_POWERS = {"beta1_power": "beta1", "beta2_power": "beta2"}
_KERAS_LISTS = {"momentums": "momentum", "_momentums": "m", "_velocities": "v", "_velocity_hats": "vhat"}
_KERAS_SCALARS = {"_iterations": "iter", "iterations": "iter", "_learning_rate": "learning_rate"}
_KERAS_BETA = 0.9
"""Keras's default, for a beta that changes here. A checkpoint does not say which it had."""


class Contents(NamedTuple):
    weights: dict[str, str]
    """The key of each variable's tensor, under each name that it may be asked for by."""
    state: Raw
    """Its weights go by the keys of their tensors."""


def read(tensors: Values, nodes: Sequence[Any]) -> Contents:
    """`nodes` are the objects of a `tf.train.Checkpoint`, of which a `Saver` has none."""
    return _by_objects(tensors, nodes) if nodes else _by_names(tensors)


def _by_names(tensors: Values) -> Contents:
    weights, scalars = {}, {}
    slots: dict[Key, dict[str, Value]] = {}
    for key, value in tensors.items():
        owner, _, last = key.rpartition("/")
        weight = _weight_behind(owner, tensors) if last in _SAVER_SLOTS or last.endswith(names.PER_WEIGHT) else None
        if weight:
            slots.setdefault(weight, {})[_SAVER_SLOTS.get(last, last)] = value
        else:
            weights[key] = key
            if last in (*_POWERS, "applied_steps"):
                scalars[last] = value
    return Contents(weights, Raw(scalars, slots))


def _weight_behind(owner: str, tensors: Values) -> str | None:
    """A slot that was created inside a variable scope has that scope in front of its weight's name."""
    parts = owner.split("/")
    parts = parts[:-1] if parts[-1] == names.MASTER else parts
    return next((name for name in ("/".join(parts[i:]) for i in range(len(parts))) if name in tensors), None)


def _by_objects(tensors: Values, nodes: Sequence[Any]) -> Contents:
    variables = {i: a for i, node in enumerate(nodes) for a in node.attributes if a.name == "VARIABLE_VALUE"}
    keys = {i: variable.checkpoint_key for i, variable in variables.items()}
    full_names = [variable.full_name for variable in variables.values()]
    weights = {key.split("/.ATTRIBUTES/")[0]: key for key in keys.values()}
    weights.update({v.full_name: v.checkpoint_key for v in variables.values() if full_names.count(v.full_name) == 1})
    scalars: dict[str, Value] = {}
    slots: dict[Key, dict[str, Value]] = {}

    def children_of(node: int) -> dict[str, int]:
        return {child.local_name: child.node_id for child in nodes[node].children}

    for number, node in enumerate(nodes):
        children = children_of(number)
        found = [(s.original_variable_node_id, s.slot_name, s.slot_variable_node_id) for s in node.slot_variables]
        if "_trainable_variables" in children:  # Newer Keras optimizers keep lists that run beside their weights.
            trained = children_of(children["_trainable_variables"])
            for attribute in _KERAS_LISTS.keys() & children.keys():
                listed = children_of(children[attribute])
                found += [(trained[i], _KERAS_LISTS[attribute], listed[i]) for i in listed.keys() & trained.keys()]
        for weight, name, slot in found:
            if weight in keys and slot in keys:
                slots.setdefault(keys[weight], {})[name] = tensors[keys[slot]]
        if found:
            scalars.update({_KERAS_SCALARS.get(n, n): tensors[keys[i]] for n, i in children.items() if i in keys})
    return Contents(weights, Raw(scalars, slots))


def translated(state: Raw, options: Mapping[Key | None, Mapping[str, Any]], refuse: Callable[[str], Exception]) -> Raw:
    """Return a stock optimizer's state as ours would have stored it.

    `options` has the algorithm's options for each weight that is wanted, and under None those outside any group.
    """
    slots = {key: dict(own) for key, own in state.slots.items() if key in options}
    if "applied_steps" in state.scalars:  # It is ours.
        return Raw(state.scalars, slots)
    kept = {name for own in slots.values() for name in own}
    if kept and kept != {"momentum"} and kept - {"vhat"} != {"m", "v"}:
        raise refuse(f"its optimizer keeps {', '.join(sorted(kept))}, so it is neither momentum nor Adam")
    scalars = {name: state.scalars[name] for name in _POWERS if name in state.scalars}
    for key, own in slots.items():
        own.update({name: np.asarray(value).astype(np.float32) for name, value in own.items()})
        if "iter" not in state.scalars:
            continue
        if "momentum" in own:  # Keras accumulates -rate * gradient.
            rate = 1.0 if options[key].get("rate_in_momentum") else np.asarray(state.scalars.get("learning_rate", 0))
            if not rate:
                raise refuse("its momentum includes a learning rate that it does not store. Set rate_in_momentum")
            own["momentum"] = np.asarray(own["momentum"]) * np.float32(-1 / float(rate))
        else:
            scalars, powers = _powers(state, options[None]), _powers(state, options[key])
            own.update({} if powers == scalars else {n + names.PER_WEIGHT: value for n, value in powers.items()})
    return Raw(scalars, slots)


def _powers(state: Raw, options: Mapping[str, Any]) -> dict[str, Value]:
    steps = int(np.asarray(state.scalars["iter"])) + 1
    betas = {power: options[beta] for power, beta in _POWERS.items() if beta in options}
    return {n: np.asarray((b if isinstance(b, float) else _KERAS_BETA) ** steps, np.float32) for n, b in betas.items()}
