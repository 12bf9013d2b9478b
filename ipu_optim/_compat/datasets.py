"""Dataset iterators."""

from __future__ import annotations

import tensorflow as tf


def without_tuning_thread(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turn autotuning off, unless it was asked for. Recent versions wait up to a minute for its thread to end."""
    options = tf.data.Options()
    if not hasattr(options, "autotune") or dataset._options_attr.autotune.enabled:
        return dataset
    options.autotune.enabled = False
    return dataset.with_options(options)


def has_unseeded_order(dataset: tf.data.Dataset) -> bool:
    """Whether a dataset, or one that it reads from, shuffles differently in each process."""
    dataset = getattr(dataset, "_dataset", dataset)  # A dataset of TensorFlow 1 wraps one of TensorFlow 2.
    seeds = [getattr(dataset, name, None) for name in ("_seed", "_seed2")]
    unseeded = all(seed is not None and tf.get_static_value(seed) == 0 for seed in seeds)
    return unseeded or any(map(has_unseeded_order, dataset._inputs()))
