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


def restore_from_if_absent(variable: tf.Variable, older: str, mark: str, *, as_zero: bool = False) -> tf.Variable:
    """Let a `Saver` fill a graph's variable from the tensor named `older`, if a checkpoint's index lacks `mark`.

    With `as_zero` the variable is then cleared instead, and `older` is any tensor of its dtype.

    Returns the object to list for a `Saver` in the variable's place, as the graph's collection does from now on.
    """
    entry = alias(variable, cls=_with_substitute(variable.__class__))
    entry.specs = [saveable_object.SaveSpec(variable.read_value, "", variable.op.name, variable.dtype, variable.device)]
    entry.substitute, entry.mark, entry.as_zero = older, mark, as_zero
    listed = variable.graph.get_collection_ref(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
    listed[:] = [entry if each is variable else each for each in listed]
    return entry


@functools.lru_cache(maxsize=None)
def _with_substitute(cls: type) -> type:
    return type(cls)(cls.__name__, (cls, _Substitutable), {})


class _Substitutable(saveable_object.SaveableObject):
    def restore(self, restored_tensors: Sequence[tf.Tensor], restored_shapes: Any) -> tf.Operation:
        (value,) = restored_tensors
        prefix, names = value.op.inputs[:2]
        with tf.device(value.device):
            # No op lists a checkpoint's names. Its index is not compressed, and shortens only their beginnings.
            index = tf.io.read_file(prefix + ".index")
            present = tf.strings.regex_full_match(index, rf"\C*{re.escape(self.mark)}\C*")
            value.op._update_input(1, tf.where(tf.equal(names, self.op.name) & ~present, self.substitute, names))
            if self.as_zero:
                value = tf.where(present, value, tf.zeros(self.shape, self.dtype))
        return self.assign(value, read_value=False)
