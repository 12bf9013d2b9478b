"""A Keras optimizer's update in its separate parts, for the wrappers that put something between them.

There are three families: the `OptimizerV2` of Keras 2.6, which tf-keras calls legacy, tf-keras's own, and Keras 3's.
Importing this module imports Keras.
"""

from __future__ import annotations

from typing import Any, List, Sequence, Tuple

import tensorflow as tf

from ipu_optim._compat.keras import IS_KERAS_3, keras

Pairs = List[Tuple[Any, Any]]

version_2: Any = None if IS_KERAS_3 else getattr(keras.optimizers, "legacy", keras.optimizers)
"""The module that has the `OptimizerV2` family."""

_KERAS_3_SLOTS = {"m": "_momentums", "v": "_velocities", "rms": "_velocities", "mg": "_average_gradients"}


def is_version_2(optimizer: Any) -> bool:
    return not IS_KERAS_3 and isinstance(optimizer, version_2.Optimizer)


def create_slots(optimizer: Any, weights: Sequence[Any]) -> None:
    with tf.init_scope():
        if is_version_2(optimizer):
            optimizer._create_all_weights(weights)
        elif not getattr(optimizer, "built", False):
            optimizer.build(weights)
        elif IS_KERAS_3:
            optimizer._check_variables_are_known(weights)


def summed_over_replicas(optimizer: Any, pairs: Pairs) -> Pairs:
    if is_version_2(optimizer):
        return list(optimizer._aggregate_gradients(optimizer._transform_unaggregated_gradients(pairs)))
    gradients, weights = zip(*pairs)
    return list(zip(tf.distribute.get_replica_context().all_reduce("SUM", list(gradients)), weights))


def transformed(optimizer: Any, pairs: Pairs) -> Pairs:
    """Clip, and run any `gradient_transformers`."""
    if is_version_2(optimizer):
        return list(optimizer._transform_gradients(pairs))
    gradients, weights = zip(*pairs)
    return list(zip(optimizer._clip_gradients(list(gradients)), weights))


def update(optimizer: Any, pairs: Pairs) -> list[Any]:
    """Apply dense gradients as they are, and count no iteration."""
    if is_version_2(optimizer):
        return [optimizer._resource_apply_dense(gradient, weight, None) for gradient, weight in pairs]
    optimizer._apply_weight_decay([weight for _, weight in pairs])
    rate = [optimizer.learning_rate] if IS_KERAS_3 else []
    return [optimizer.update_step(gradient, weight, *rate) for gradient, weight in pairs]


def rate(optimizer: Any, dtype: tf.DType) -> tf.Tensor:
    """Return the learning rate, with any schedule read at the optimizer's own count."""
    return optimizer._decayed_lr(dtype) if is_version_2(optimizer) else tf.cast(optimizer.learning_rate, dtype)


def has_schedule(optimizer: Any) -> bool:
    if is_version_2(optimizer):
        given, decays = optimizer._hyper.get("learning_rate"), optimizer._initial_decay > 0
    else:
        given, decays = optimizer._learning_rate, False
    return decays or isinstance(given, keras.optimizers.schedules.LearningRateSchedule)


def slot(optimizer: Any, weight: Any, name: str) -> Any:
    """Return a slot of a stock optimizer, by the name that it has in Keras 2."""
    if is_version_2(optimizer):
        return optimizer.get_slot(weight, name)
    momentum = "momentums" if hasattr(optimizer, "momentums") else "_momentums"
    return getattr(optimizer, _KERAS_3_SLOTS.get(name, momentum))[optimizer._get_variable_index(weight)]
