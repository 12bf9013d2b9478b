"""Noticing what `fit` does to an accumulation: leaving a window unfinished, and filling one with unequal batches."""

from __future__ import annotations

import warnings

import tensorflow as tf

from ipu_optim._compat.keras import read
from ipu_optim.errors import ConfigWarning
from ipu_optim.step import variables

_NO_SIZE = 2**31 - 1


class BatchSizes:
    """The least and the greatest size since the last report. They are variables, since `fit` runs a graph."""

    def __init__(self) -> None:
        self._least = variables.create("ipu_optim/least_batch", _NO_SIZE, tf.int32)
        self._most = variables.create("ipu_optim/most_batch", 0, tf.int32)

    def note(self, batch: tf.Tensor) -> None:
        size = tf.shape(batch)[0]
        self._least.assign(tf.minimum(self._least, size))
        self._most.assign(tf.maximum(self._most, size))

    def report(self) -> None:
        least, most = int(read(self._least)), int(read(self._most))
        if least < most:
            message = (
                f"Batches of {least} to {most} examples were accumulated as if they were of one size, so the examples "
                "of the short ones weigh more. Make the batch size divide the data, or batch with drop_remainder=True."
            )
            warnings.warn(message, ConfigWarning, stacklevel=2)
        self._least.assign(_NO_SIZE)
        self._most.assign(0)


def report_pending(pending: int, count: int) -> None:
    if pending:
        message = (
            f"fit has ended with {pending} of {count} micro-batches accumulated. They reach the weights only if "
            "training goes on. Train on a multiple of gradient_accumulation_count batches to avoid that."
        )
        warnings.warn(message, ConfigWarning, stacklevel=2)
