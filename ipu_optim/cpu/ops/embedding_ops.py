"""Embedding tables."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim.cpu.ops._host_embedding import (  # noqa: F401
    HostEmbedding,
    HostEmbeddingOptimizerSpec,
    HostEmbeddingSGDGAOptimizerSpec,
    create_host_embedding,
)


def embedding_lookup(
    params: Any,
    ids: tf.Tensor,
    serialization_factor: int = 1,
    indices_are_sorted: bool = False,
    name: str | None = None,
) -> tf.Tensor:
    """Return the rows `ids` of `params`. As on an IPU, the gradient is dense."""
    rows = int(params.shape[0])
    if serialization_factor < 1 or rows % serialization_factor:
        raise ValueError(f"serialization_factor is {serialization_factor}: give a divisor of the {rows} rows.")
    return tf.gather_nd(tf.reshape(params, params.shape), tf.expand_dims(ids, -1), name=name)
