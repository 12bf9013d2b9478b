"""Variables that a `tf.compat.v1.train.Saver` can restore from checkpoints which are older than they are.

A `Saver` asks for all its variables by name in one op, which fails if one is missing. So the list of names is made
to depend on the file: where that has none of the newer variables, each is read from an older one instead.
"""

from __future__ import annotations

import functools
import re
from typing import Any, Sequence

import tensorflow as tf
from tensorflow.python.training.saving import saveable_object

from ipu_optim._compat.variables import alias


def saver_entry(
    variable: tf.Variable,
    older: str | None,
    mark: str,
    *,
    as_zero: bool = False,
    same_as: tf.Variable | None = None,
    disagreement: str = "",
) -> tf.Variable:
    """Return the object to list for a `Saver` in a graph variable's place, as the graph's collection does from now on.

    If a checkpoint's index lacks `mark`, it is filled from the tensor named `older`. With `as_zero` it is then cleared
    instead, and `older` is any tensor of its dtype. If the variable is a second name for the entry `same_as`, a
    restore that has different values for the two fails with the message `disagreement`.
    """
    entry = alias(variable, cls=_as_entry(variable.__class__))
    with variable.graph.as_default(), variable.graph.name_scope(None), tf.control_dependencies(None):
        # A `Saver` tells its variables apart by their ops.
        entry.own_op = variable.op if same_as is None else tf.no_op(variable.name.partition(":")[0])
    name = entry.own_op.name
    entry._handle_name = f"{name}:0"
    entry.specs = [saveable_object.SaveSpec(variable.read_value, "", name, variable.dtype, variable.device)]
    entry.substitute, entry.mark, entry.as_zero = older, mark, as_zero
    entry.first_restored = {} if same_as is None else same_as.first_restored
    entry.disagreement = disagreement
    listed = variable.graph.get_collection_ref(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
    if same_as is None:
        listed[:] = [entry if each is variable else each for each in listed]
    else:
        entry.to_proto = lambda export_scope=None: None  # A meta graph must list each variable once.
        listed.append(entry)
    return entry


@functools.lru_cache(maxsize=None)
def _as_entry(cls: type) -> type:
    return type(cls)(cls.__name__, (cls, _Entry), {"op": property(lambda entry: entry.own_op)})


class _Entry(saveable_object.SaveableObject):
    def restore(self, restored_tensors: Sequence[tf.Tensor], restored_shapes: Any) -> tf.Operation:
        (value,) = restored_tensors
        (prefix, names), name = value.op.inputs[:2], self.specs[0].name
        first, checks = self.first_restored.setdefault(value.op, value), []
        with tf.device(value.device):
            if first is not value:
                checks = [tf.debugging.Assert(tf.reduce_all(tf.equal(first, value)), [self.disagreement, name])]
            if self.substitute is not None:
                # No op lists a checkpoint's names. Its index is not compressed, and shortens only their beginnings.
                index = tf.io.read_file(prefix + ".index")
                present = tf.strings.regex_full_match(index, rf"\C*{re.escape(self.mark)}\C*")
                value.op._update_input(1, tf.where(tf.equal(names, name) & ~present, self.substitute, names))
                if self.as_zero:
                    value = tf.where(present, value, tf.zeros(self.shape, self.dtype))
        return tf.group(*checks, self.assign(value, read_value=False))
