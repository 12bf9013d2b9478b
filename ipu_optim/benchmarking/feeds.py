"""The data that goes into a program that is being timed, and the results that come out."""

from __future__ import annotations

import collections
import contextlib
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.backend import choice
from ipu_optim.benchmarking import timing

_READ_AHEAD = 32
_SECONDS_ALONE, _SECONDS_PER_RUN = 1.0, 0.1


def batch_size_of(element: Any) -> int:
    """Return the length that most of a micro-batch's tensors have in their first axis. Scalars are one example."""
    tensors = [each for each in tf.nest.flatten(element) if hasattr(each, "shape") and tf.TensorShape(each.shape).rank]
    data = [each for each in tensors if (list(each.shape), each.dtype) != ([2], tf.int32)]  # That may be a seed.
    lengths = collections.Counter(int(each.shape[0] or 1) for each in data or tensors)
    return lengths.most_common(1)[0][0] if lengths else 1


def read_ahead(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The SDK's infeed reads while the device computes. The fallback's would add the two times."""
    return dataset if choice().is_sdk else dataset.prefetch(_READ_AHEAD)


def are_finite(values: Any) -> bool | None:
    arrays = [np.asarray(value) for value in tf.nest.flatten(values) if value is not None]
    floats = [array for array in arrays if array.dtype.kind == "f" and array.size]
    return all(np.isfinite(array).all() for array in floats) if floats else None


def reader_of(outfeed: Any, session: tf.compat.v1.Session | None) -> Callable[[], Any]:
    """Return a function that waits for the device, and empties an outfeed."""
    if outfeed is None:
        return lambda: None
    fetches = None
    if session:
        _compat.reopen(session.graph)
        with session.graph.as_default():
            fetches = outfeed.dequeue()

    def read() -> Any:
        with contextlib.suppress(tf.errors.FailedPreconditionError):  # The program itself has taken the last value.
            return session.run(fetches) if session else outfeed.dequeue(wait_for_completion=True)

    return read


def elements_per_second(dataset: tf.data.Dataset, session: tf.compat.v1.Session | None, usual: float) -> float | None:
    """Time a dataset by itself, in runs that would be short at the `usual` rate. Some cannot be read twice."""
    stride = max(1, round(usual * _SECONDS_PER_RUN))
    with session.graph.as_default() if session else contextlib.nullcontext(), tf.device("/device:CPU:0"):
        if session:
            _compat.reopen(session.graph)
        numbers = dataset.repeat().enumerate().map(lambda number, _: number)  # Python sees only one in each stride.
        marks = _compat.without_tuning_thread(numbers.filter(lambda number: tf.equal(number % stride, 0)))
        try:
            if not session:
                return stride / timing.pace_of(iter(marks).get_next, _SECONDS_ALONE).seconds
            iterator = tf.compat.v1.data.make_initializable_iterator(marks)
            session.run(iterator.initializer)
            return stride / timing.pace_of(session.make_callable(iterator.get_next()), _SECONDS_ALONE).seconds
        except tf.errors.OpError:
            return None
