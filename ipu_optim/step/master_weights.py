"""The float32 copy of a 16-bit weight."""

from __future__ import annotations

import contextlib

import tensorflow as tf

from ipu_optim.step import narrowing
from ipu_optim.targets import Target


def current(master: tf.Variable, weight: tf.Variable) -> tf.Tensor:
    """Return the copy's value, or the weight's wherever that was initialized, restored or assigned since.

    Under stochastic rounding, casting the copy again need not give the weight. So the copy is kept as long as the
    weight is either of the two 16-bit values around it.
    """
    kept, value = master.read_value(), tf.cast(weight, tf.float32)
    return tf.where(tf.abs(kept - value) < narrowing.spacing(kept, weight.dtype), kept, value)


def store(copy: tf.Variable, weight: tf.Variable, target: Target, *, lasting: bool) -> None:
    """Round a copy into its weight. A `lasting` one loses nothing to the nearest value, on which replicas agree."""
    with target.rounding_to_nearest() if lasting else contextlib.nullcontext():
        value = tf.cast(copy.read_value(), weight.dtype)
    weight.assign(value, read_value=False)
