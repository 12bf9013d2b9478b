"""`tf.compat.v1.train.Saver`, which tells nobody that it restores, and needs every one of its variables in the file.

So no plan is made. Instead, the variables that older files may lack are listed for it as entries that see to that.
"""

from __future__ import annotations

from typing import Iterable, Mapping

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.state import names

_DIFFERENT_AGES = (
    "Weights that share a bias correction here have trained for different numbers of steps in this checkpoint. "
    "Restore it with the groups that it was saved with. One of them has the variable"
)


class SaverEntries:
    def __init__(self) -> None:
        self._entries: dict[int, tuple[tf.Variable, tf.Variable]] = {}

    def entry_for(self, variable: tf.Variable) -> tf.Variable:
        return self._entries[id(variable)][1] if id(variable) in self._entries else variable

    def add_own_scalar(self, own: tf.Variable, same_as: tf.Variable | None, shared: tf.Variable | None) -> None:
        """A file without any per-weight scalar fills it from the `shared` one. Those of one memory must agree."""
        if _compat.graph_of(own):
            original = None if same_as is None else self.entry_for(same_as)
            older = None if shared is None else shared.op.name
            entry = _compat.saver_entry(own, older, names.PER_WEIGHT, same_as=original, disagreement=_DIFFERENT_AGES)
            self._entries[id(own)] = own, entry

    def add_master(self, slots: Mapping[str, tf.Variable], others: Iterable[str], any_float: tf.Variable) -> None:
        """In a file without float32 copies, this weight's is zero, and its `others` are named after the weight."""
        master = slots[names.MASTER]
        if not _compat.graph_of(master) or id(master) in self._entries:
            return
        # The index has a name without the start that it shares with the one before, and then 8, 1 for float32.
        mark = f"{names.MASTER[1:]}\x08\x01"
        self._entries[id(master)] = master, _compat.saver_entry(master, any_float.op.name, mark, as_zero=True)
        for slot in (slots[name] for name in others if name in slots):
            older = "/".join(slot.op.name.rsplit(f"/{names.MASTER}/", 1))
            self._entries[id(slot)] = slot, _compat.saver_entry(slot, older, mark)

    def remove(self, variable: tf.Variable | None) -> None:
        self._entries.pop(id(variable), None)
