"""Dataset iterators."""

from __future__ import annotations

from typing import Any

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


def restart_iterator(iterator: Any, dataset: tf.data.Dataset) -> Any:
    """Point an iterator at the start of a dataset, keeping the handle that traced programs hold."""
    return tf.raw_ops.MakeIterator(dataset=dataset._variant_tensor, iterator=iterator._iterator_resource)


def next_as_optional(iterator: Any) -> tf.experimental.Optional:
    """Like `get_next_as_optional`, without the colocation that a function cannot resolve in graph mode."""
    specs = tf.nest.flatten(iterator.element_spec)
    element = tf.raw_ops.IteratorGetNextAsOptional(
        iterator=iterator._iterator_resource,
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
    )
    return tf.OptionalSpec(iterator.element_spec)._from_components([element])
