"""The built-in task: predict the next byte of a text."""

from __future__ import annotations

from pathlib import Path
from typing import Optional

import numpy as np
import tensorflow as tf
from typing_extensions import Literal

from ipu_optim import schema
from ipu_optim.backend import api
from ipu_optim.schema import Count, Fraction
from ipu_optim.training.task import Task

_BYTES, _EMBEDDING, _LENGTH = 256, 16, 32
_HELD_OUT = 20
"""Every twentieth example is for validation."""


def text(
    path: Optional[str] = None,
    width: Count = 128,
    context: Count = 8,
    dropout: Fraction = 0.0,
    batch_size: Count = 4,
    dtype: Literal["float32", "float16"] = "float32",
) -> Task:
    """A network with one hidden layer, which sees the last few bytes.

    Args:
        path: A text file. By default, the documentation that comes with Python.
        width: The size of the hidden layer.
        context: How many bytes it sees.
        dropout: The share of hidden units that are dropped in training.
        batch_size: Examples per micro-batch. An example has 32 bytes to predict.
        dtype: That of the weights and the activations. The loss is always float32.
    """
    data = np.frombuffer(Path(path).read_bytes() if path else _python_documentation(), np.uint8)
    size, needed = context + _LENGTH, _HELD_OUT * batch_size * (context + _LENGTH)
    if data.size < needed:
        schema.refuse("task.path", path, f"it has {data.size} bytes. Give a text of at least {needed}.")
    examples = data[: data.size // size * size].reshape(-1, size).astype(np.int32)
    held_out = np.arange(len(examples)) % _HELD_OUT == 0

    def weight(name: str, *shape: int, deviation: float) -> tf.Variable:
        return tf.Variable(np.random.normal(0, deviation, shape).astype(dtype), name=name)

    embedding = weight("embedding", _BYTES, _EMBEDDING, deviation=1.0)
    kernel = weight("hidden/kernel", context * _EMBEDDING, width, deviation=(context * _EMBEDDING) ** -0.5)
    bias = weight("hidden/bias", width, deviation=0.0)
    output_kernel = weight("output/kernel", width, _BYTES, deviation=0.01)
    output_bias = weight("output/bias", _BYTES, deviation=0.0)

    def encode(codes: tf.Tensor, training: bool, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        windows = tf.stack([codes[:, start : start + _LENGTH] for start in range(context)], axis=-1)
        seen = tf.reshape(tf.gather(embedding, windows), [-1, context * _EMBEDDING])
        hidden = tf.nn.relu(seen @ kernel + bias)
        if training and dropout:
            hidden = api().rand_ops.dropout(hidden, dropout, seed=seed)
        return hidden, tf.reshape(codes[:, context:], [-1])

    def predict(hidden: tf.Tensor, targets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        logits = tf.cast(hidden @ output_kernel + output_bias, tf.float32)
        right = tf.equal(tf.argmax(logits, axis=-1, output_type=tf.int32), targets)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits), right

    return Task([encode, predict], examples[~held_out], batch_size, examples[held_out], ("loss", "accuracy"))


def _python_documentation() -> bytes:
    from pydoc_data.topics import topics

    return "".join(topics.values()).encode()
