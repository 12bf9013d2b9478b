"""Dropout."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from ipu_optim.cpu._engine import arithmetic, markers, program, system


def dropout(
    x: tf.Tensor,
    rate: float = 0.5,
    noise_shape: Sequence[int] | None = None,
    seed: Any = None,
    name: str | None = None,
    ref: bool = True,
) -> tf.Tensor:
    """Zero a share `rate` of the elements, and scale the rest by `1 / (1 - rate)`.

    A `seed`, two integers, fixes the mask. Without one each replica draws its own. No mask is an IPU's.
    """
    x = tf.convert_to_tensor(x)
    if not 0 <= rate < 1:
        raise ValueError(f"rate is {rate}: give at least 0 and less than 1.")
    if noise_shape and (len(noise_shape) != x.shape.rank or any(n not in (1, d) for n, d in zip(noise_shape, x.shape))):
        raise ValueError(f"noise_shape is {noise_shape}: give x's size or 1 for each axis of {x.shape}.")
    shape = list(noise_shape) if noise_shape else tf.shape(x)
    seed = None if seed is None else tf.convert_to_tensor(seed)
    if seed is not None and seed.shape != [2]:
        raise ValueError(f"seed has shape {seed.shape}: give two integers.")
    with tf.name_scope(markers.FROM_SEED):
        is_kept = (_uniform(shape) if seed is None else tf.random.stateless_uniform(shape, seed)) >= rate
    return tf.where(is_kept, x * (1 / (1 - rate)), tf.zeros([], x.dtype), name)


def _uniform(shape: Any) -> tf.Tensor:
    ordinal = program.current_ordinal() or 0
    if tf.inside_function():  # A program's random ops are seeded when it is bound.
        return tf.random.uniform(shape, name=markers.SAME_SEED if system.state.identical_replicas else None)
    seeds = [seed for seed in tf.compat.v1.get_seed(None) if seed]
    return tf.random.stateless_uniform(shape, tf.reshape(arithmetic.keys(ordinal, 1, seeds=seeds), [2]))
