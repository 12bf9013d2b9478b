"""Two ways of leaving variables as they were: by not running their update, or by putting the old values back."""

from __future__ import annotations

from typing import Any, Callable, Iterable

import tensorflow as tf

from ipu_optim import _compat


def by_branch(action: Callable[[], tf.Tensor], condition: Any) -> tf.Tensor:
    return tf.cond(condition, action, lambda: tf.constant(False))


def by_selection(action: Callable[[], tf.Tensor], guarded: Iterable[tuple[Any, tf.Tensor]]) -> tf.Tensor:
    """Run `action`, and keep each variable's new value only if the condition beside its handle holds."""
    specs = [(condition, handle, _compat.variable_spec(handle)) for condition, handle in guarded]
    before = [(c, h, tf.raw_ops.ReadVariableOp(resource=h, dtype=s.dtype)) for c, h, s in specs if s is not None]
    with tf.control_dependencies([old for _, _, old in before]):
        done = action()
    restored = []
    for keep, handle, old in before:
        with tf.control_dependencies([done]):
            new = tf.raw_ops.ReadVariableOp(resource=handle, dtype=old.dtype)
        if new.dtype.is_floating and new.shape.rank:
            # An op goes to the IPU of its first operand. With the bare condition there, all state would go to one.
            keep = tf.logical_and(tf.logical_or(tf.equal(new, new), tf.math.is_nan(new)), keep)
        restored.append(tf.raw_ops.AssignVariableOp(resource=handle, value=tf.where(keep, new, old)))
    with tf.control_dependencies([op for op in restored if op is not None]):
        return tf.identity(done)
