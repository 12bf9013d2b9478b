"""Keras's files: a flat list in which the slots of the weight at position 3 are named `weight_3.<slot>`.

A SavedModel with TensorFlow's slots would load only where their owner's class is known. The notes name the weight at
each position. Files of releases before 0.4 have no notes, and count only the weights that were given to the optimizer.
"""

from __future__ import annotations

import json
import re
from typing import Any, Mapping, Sequence, TypeVar

import numpy as np

from ipu_optim.state import names
from ipu_optim.state.formats import checkpoint
from ipu_optim.state.snapshot import Key, Notes, Raw, Value, Values

CONTENTS = "contents"
"""The entry that holds the notes and the names of the other entries, in the formats that have only arrays."""
_SLOT = re.compile(r"weight_(\d+)\.(.*)")
_T = TypeVar("_T")


def entries(scalars: Mapping[str, _T], slots: Sequence[Mapping[str, _T]]) -> dict[str, _T]:
    found = dict(sorted(scalars.items()))
    for position, own in enumerate(slots):
        found.update({f"weight_{position}.{name}": own[name] for name in sorted(own)})
    return {names.flat(name): value for name, value in found.items()}


def contents(notes: Notes, entry_names: Sequence[str]) -> np.ndarray:
    text = json.dumps({"notes": checkpoint.as_words(notes), "entries": list(entry_names)})
    return np.frombuffer(text.encode(), np.uint8)


def names_in(first: Any) -> list[str] | None:
    """Return the names of a list of arrays, if its first array is the contents."""
    is_contents = first.dtype == np.uint8 and len(first.shape) == 1
    return [CONTENTS, *json.loads(np.asarray(first).tobytes())["entries"]] if is_contents else None


def read(values: Values, words: Sequence[str] = ()) -> Raw:
    """`words` are the notes, unless the contents are among the values."""
    scalars: dict[str, Value] = {}
    slots: dict[Key, dict[str, Value]] = {}
    for name, value in values.items():
        match = _SLOT.fullmatch(name)
        if match:
            slots.setdefault(int(match[1]), {})[match[2]] = value
        elif name == CONTENTS:
            words = json.loads(np.asarray(value).tobytes())["notes"]
        else:
            scalars[name] = value
    return Raw(scalars, slots, checkpoint.notes_in(words))


def positions(saved: Sequence[str], ours: Sequence[str], *, whole_models: bool) -> dict[int, int] | None:
    """Return, for each position in a file, that of the same weight here, or None if that cannot be told.

    Keras numbers the layers that have no name, and the numbers depend on what else the process has built.
    """

    def unnumbered(each: Sequence[str]) -> list[str]:
        return [re.sub(r"_\d+(?=/|$)", "", name) for name in each]

    in_order = dict(enumerate(range(len(saved))))
    if unnumbered(saved) == unnumbered(ours):
        return in_order
    theirs, own = set(saved), set(ours)
    if len(theirs) == len(saved) and len(own) == len(ours) and (theirs <= own or own <= theirs):
        position = {name: number for number, name in enumerate(ours)}
        return {number: position[name] for number, name in enumerate(saved) if name in own}
    # Keras loads the weights themselves in this order, whatever their layers are called.
    kinds = [[name.rpartition("/")[2] for name in unnumbered(each)] for each in (saved, ours)]
    return in_order if whole_models and kinds[0] == kinds[1] else None


def renamed(raw: Raw, ours: Mapping[Key, str]) -> Raw:
    """An optimizer that makes its own variables names them after their weights. Give them the names of `ours`."""
    saved = enumerate(raw.notes.weights or ())
    prefixes = {names.flat(f"{old}/"): names.flat(f"{ours[position]}/") for position, old in saved if position in ours}

    def new_name(name: str) -> str:
        old = max((prefix for prefix in prefixes if name.startswith(prefix)), key=len, default="")
        return prefixes.get(old, "") + name[len(old) :]

    return Raw({new_name(name): value for name, value in raw.scalars.items()}, raw.slots, raw.notes)
