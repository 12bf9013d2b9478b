"""`tf.train.Checkpoint`: scalars are the optimizer's children, slots are TensorFlow's, and notes are empty objects."""

from __future__ import annotations

import dataclasses
import json
from typing import Iterable, Sequence

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.state.snapshot import Notes, Raw, Value
from ipu_optim.state.variables import Writer

_ALGORITHMS, _OTHER_NOTES = "ipu_optim.label.", "ipu_optim.notes."


def as_words(notes: Notes) -> list[str]:
    """Return the names of the empty objects that hold these notes."""
    others = {
        field.name: getattr(notes, field.name)
        for field in dataclasses.fields(notes)[1:]
        if getattr(notes, field.name) is not field.default
    }
    return [f"{_ALGORITHMS}{notes.algorithms}"] * bool(notes.algorithms) + [_OTHER_NOTES + json.dumps(others)] * bool(
        others
    )


def notes_in(words: Iterable[str]) -> Notes:
    notes = Notes()
    for word in words:
        if word.startswith(_ALGORITHMS):
            notes = dataclasses.replace(notes, algorithms=word[len(_ALGORITHMS) :])
        elif word.startswith(_OTHER_NOTES):
            notes = dataclasses.replace(notes, **json.loads(word[len(_OTHER_NOTES) :]))
    return notes


def read(saved: _compat.SavedObject) -> Raw:
    return Raw(saved.children, dict(saved.slots.items()), notes_in(saved.empty_children))


class RestoreWriter(Writer):
    """Writes as a part of TensorFlow's restore, whose status then covers our variables too."""

    def __init__(self, saved: _compat.SavedObject) -> None:
        super().__init__()
        self._saved = saved

    def write(self, pairs: Sequence[tuple[tf.Variable, Value | None]]) -> None:
        with tf.init_scope():
            if tf.executing_eagerly():
                super().write(pairs)
            for variable, value in pairs:
                self._saved.mark_as_restored(variable)
                if not tf.executing_eagerly():
                    self._saved.add_restore_op(variable, value)

    def starts_fresh(self, variable: tf.Variable) -> None:
        self._saved.mark_as_restored(variable)
        if not tf.executing_eagerly():
            self._saved.add_restore_op(variable, None)
