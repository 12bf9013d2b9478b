"""Measuring how fast the host reads a dataset."""

from __future__ import annotations

import json
import time
from typing import Any

import numpy as np
import tensorflow as tf

from ipu_optim.cpu.ipu_infeed_queue import IPUInfeedQueue


def dataset_benchmark(
    dataset: tf.data.Dataset,
    number_of_epochs: int,
    elements_per_epochs: int,
    print_stats: bool = True,
    apply_debug_options: bool = True,
    do_memcpy: bool = True,
) -> tf.Tensor:
    """Read `elements_per_epochs` elements in each epoch, and return a vector of one JSON text.

    Its `epochs` each have `elements_processed`, `total_bytes_processed`, `time_elapsed` in seconds,
    `elements_per_second`, and `bandwidth` in GB/s. Nothing is copied to a device here, whatever `do_memcpy` says.
    """
    if not hasattr(dataset, "element_spec"):
        raise TypeError(f"dataset must be a tf.data.Dataset, not a {type(dataset).__name__}.")
    if number_of_epochs < 1 or elements_per_epochs < 1:
        raise ValueError(
            f"number_of_epochs is {number_of_epochs} and elements_per_epochs {elements_per_epochs}: give at least 1."
        )

    def report(seconds: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        epochs = [_statistics(elements_per_epochs, *each) for each in zip(sizes, seconds)]
        for number, epoch in enumerate(epochs if print_stats else ()):
            print(f"Epoch {number}: {epoch['elements_per_second']:.6g} elements/s, {epoch['bandwidth']:.3g} GB/s")
        return np.array([json.dumps({"epochs": epochs}).encode()])

    @tf.function(autograph=False)
    def measure() -> tf.Tensor:
        iterator = iter(dataset.repeat())
        seconds, sizes = tf.map_fn(
            lambda _: _timed_epoch(iterator, elements_per_epochs),
            tf.range(number_of_epochs),
            fn_output_signature=(tf.float64, tf.int64),
            parallel_iterations=1,
        )
        return tf.ensure_shape(tf.numpy_function(report, [seconds, sizes], tf.string), [1])

    return measure()


def infeed_benchmark(
    infeed_queue: IPUInfeedQueue,
    number_of_epochs: int,
    elements_per_epochs: int,
    print_stats: bool = True,
    do_memcpy: bool = True,
) -> tf.Tensor:
    """The same for the dataset of an infeed queue."""
    if not isinstance(infeed_queue, IPUInfeedQueue):
        raise TypeError(f"infeed_queue must be an IPUInfeedQueue, not a {type(infeed_queue).__name__}.")
    return dataset_benchmark(infeed_queue._dataset, number_of_epochs, elements_per_epochs, print_stats)


def _timed_epoch(iterator: Any, elements: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the seconds that it takes to read so many elements, and their bytes."""

    def read(index: tf.Tensor, size: tf.Tensor) -> list[tf.Tensor]:
        return [index + 1, size + sum(tf.size(x, tf.int64) * x.dtype.size for x in tf.nest.flatten(next(iterator)))]

    start = _now()
    with tf.control_dependencies([start]):
        _, size = tf.while_loop(lambda index, _: index < elements, read, [0, tf.zeros([], tf.int64)])
    with tf.control_dependencies([size]):
        return _now() - start, size


def _now() -> tf.Tensor:
    return tf.numpy_function(time.perf_counter, [], tf.float64)


def _statistics(elements: int, size: int, seconds: float) -> dict[str, float]:
    return {
        "elements_processed": int(elements),
        "total_bytes_processed": int(size),
        "time_elapsed": seconds,
        "elements_per_second": elements / seconds,
        "bandwidth": size / seconds / 1e9,
    }
