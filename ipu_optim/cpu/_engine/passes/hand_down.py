"""Hands values from the host down to the ops that need them: the keys for random numbers, and the tally's handle.

Random numbers must repeat after `reset_ipu_seed`, although micro-batches run side by side. So there is no generator.
Two keys come from the host with each run: the replica's own, and the one that all share. A loop changes them in each
iteration, and an op hashes one of them with a number of its own.

Earlier passes leave placeholders where they need such a value. Only the functions on the way to one receive it, since
a function that takes a replica's own key must run once for each replica.
"""

from __future__ import annotations

import enum
import functools
import itertools
import random
from typing import Any, Iterator

import tensorflow as tf

from ipu_optim.cpu._engine import markers, notes
from ipu_optim.cpu._engine.passes import editing
from ipu_optim.cpu._engine.passes.library import Library


class Value(enum.Enum):
    SHARED_KEY, OWN_KEY, TALLY = range(3)

    @property
    def dtype(self) -> tf.DType:
        return tf.resource if self is Value.TALLY else tf.int32


def placeholder(editor: editing.Editor, value: Value) -> str:
    return editor.add("Placeholder", [], dtype=value.dtype, **{notes.FROM_HOST: b"%d" % value.value})


def odd_numbers(purpose: str) -> Iterator[int]:
    """Yield int32s that look random, and are the same each time for one purpose."""
    generator = random.Random(purpose)
    return (generator.randrange(-(2**31), 2**31) | 1 for _ in itertools.count())


def run(library: Library) -> Library:
    """The program gains an argument for each value that it needs: the tally's handle, or the vector of all keys."""
    needed = {notes.get(node, notes.FROM_HOST) for node in library.nodes()}
    for value in (each for each in Value if each.value in needed):
        edit = functools.partial(_hand_down, value=value, steps=odd_numbers(value.name))
        library = editing.rewrite(library, functools.partial(_stands_for, value), edit)
    return library


def _stands_for(value: Value, node: Any) -> bool:
    return bool(node.op == "Placeholder" and notes.get(node, notes.FROM_HOST) == value.value)


def _hand_down(editor: editing.Editor, value: Value, steps: Iterator[int]) -> None:
    given = editor.add_argument(value.dtype)
    if editor.caller is None and value is not Value.TALLY:
        given = _key_among(editor, given, value)
    if editor.is_loop_body and value is Value.TALLY:
        editor.add_result(given, value.dtype)
    elif editor.is_loop_body:
        editor.add_result(editor.add("AddV2", [given, editor.constant(next(steps), tf.int32)], T=tf.int32), tf.int32)
    for call in editor.calls:
        editing.pass_argument(call, given, value.dtype)
    placeholders = {node.name for node in editor.nodes if _stands_for(value, node)}
    editor.redirect({f"{name}:output:0": given for name in placeholders})
    editing.remove(editor.function, placeholders)


def _key_among(editor: editing.Editor, keys: str, value: Value) -> str:
    """The shared key comes first, and then each replica's."""
    position = editor.constant(0, tf.int32)
    if value is Value.OWN_KEY:
        replica = editor.constant(0, tf.int32, name=markers.INDEX_NAME)
        position = editor.add("AddV2", [replica, editor.constant(1, tf.int32)], T=tf.int32)
    return editor.add("Gather", [keys, position], Tparams=tf.int32, Tindices=tf.int32, **{notes.HELPER: b"true"})
