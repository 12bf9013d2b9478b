"""The trainer's checkpoints: tensors by name.

weights/<variable>        the model
slots/<variable>/<slot>   the optimizer's state for that variable
optimizer/<name>          its counters, its loss scale, and scalars such as beta1_power
"""

from __future__ import annotations

from typing import Mapping, TypeVar

from ipu_optim.state.snapshot import Key, Notes, Raw, Value, Values

WEIGHTS, SLOTS, SCALARS = "weights/", "slots/", "optimizer/"
_T = TypeVar("_T")


def entries(scalars: Mapping[str, _T], slots: Mapping[str, Mapping[str, _T]]) -> dict[str, _T]:
    found = {f"{SLOTS}{weight}/{name}": slot for weight, own in slots.items() for name, slot in own.items()}
    return {**found, **{SCALARS + name: scalar for name, scalar in scalars.items()}}


def under(prefix: str, tensors: Mapping[str, _T]) -> dict[str, _T]:
    return {key[len(prefix) :]: value for key, value in tensors.items() if key.startswith(prefix)}


def read(tensors: Values, algorithms: str | None = None) -> Raw:
    slots: dict[Key, dict[str, Value]] = {}
    for key, value in under(SLOTS, tensors).items():
        weight, _, name = key.rpartition("/")
        slots.setdefault(weight, {})[name] = value
    return Raw(under(SCALARS, tensors), slots, Notes(algorithms))
