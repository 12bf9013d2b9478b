"""The two pieces of work that all contestants share, as NumPy arrays."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim.training import Task

RATE, BETA1, BETA2 = 1e-3, 0.9, 0.999
OURS = "ipu_optim"


class Update(NamedTuple):
    """One Adam update that unscales, checks that all is finite, and clips by the global norm."""

    weights: list[np.ndarray]
    scaled_gradients: list[np.ndarray]
    loss_scale: float = 1024.0
    clip_norm: float = 1.0
    epsilon: float = 1e-5
    """Near the root of `v`. Adam would otherwise hide a contestant that forgot to unscale or to clip."""

    @property
    def corrected_epsilon(self) -> float:
        """What gives the same first update where epsilon is added after the bias correction."""
        return self.epsilon / (1 - BETA2) ** 0.5


def bert_update(smoke: bool) -> Update:
    """Return the update of a 4-layer, 256-wide BERT: 11.1M parameters in 68 tensors."""
    words, width, layers = (64, 8, 0) if smoke else (30522, 256, 4)
    norm, attention = [(width,)] * 2, [(width, width), (width,)] * 4
    layer = [*attention, *norm, (width, 4 * width), (4 * width,), (4 * width, width), (width,), *norm]
    shapes, random = [(words, width), (512, width), *norm, *layer * layers], np.random.default_rng(0)
    weights, gradients = ([random.standard_normal(shape, np.float32) for shape in shapes] for _ in range(2))
    return Update([0.02 * weight for weight in weights], [30 * gradient for gradient in gradients])


@dataclass(frozen=True)
class Training:
    """Some updates of a ReLU classifier with Adam."""

    weights: list[np.ndarray]
    """Kernels and biases, in turn."""
    features: np.ndarray
    labels: np.ndarray
    micro_batch: int
    count: int
    updates: int
    epsilon: float = 1e-8

    @property
    def examples(self) -> int:
        return len(self.labels) // self.updates

    def corrected_epsilon(self, update: Any) -> Any:
        """What gives the same update, counted from 1, where epsilon is added after the bias correction."""
        return self.epsilon / (1 - BETA2**update) ** 0.5

    def windows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the data by update, micro-batch and example."""
        shape = self.updates, self.count, self.micro_batch
        return self.features.reshape(*shape, -1), self.labels.reshape(shape)

    def dataset(self) -> tf.data.Dataset:
        batches = self.features.reshape(-1, self.micro_batch, self.features.shape[-1])
        with tf.device("/device:CPU:0"):
            dataset = tf.data.Dataset.from_tensor_slices((batches, self.labels.reshape(-1, self.micro_batch)))
            return dataset.cache().repeat()


def training(widths: Sequence[int], micro_batch: int, count: int, updates: int, replicas: int = 1) -> Training:
    random, weights = np.random.default_rng(0), []
    for inputs, outputs in zip(widths, widths[1:]):
        weights += [random.standard_normal((inputs, outputs), np.float32) * (2 / inputs) ** 0.5]
        weights += [np.zeros(outputs, np.float32)]
    size = micro_batch * count * updates * replicas
    features, labels = random.standard_normal((size, widths[0]), np.float32), random.integers(widths[-1], size=size)
    return Training(weights, features, labels.astype(np.int32), micro_batch, count, updates)


def mlp(smoke: bool, updates: int = 8) -> Training:
    """Return the MLP 784-256-128-64-32-10, with 16 micro-batches of 32 in each update."""
    return training((12, 8, 10), 4, 16, 1) if smoke else training((784, 256, 128, 64, 32, 10), 32, 16, updates)


def dense_layers(x: tf.Tensor, weights: Sequence[tf.Variable], last: bool) -> tf.Tensor:
    for start in range(0, len(weights), 2):
        x = tf.nn.bias_add(tf.matmul(x, weights[start]), weights[start + 1])
        x = x if last and start + 2 == len(weights) else tf.nn.relu(x)
    return x


def cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, tf.cast(logits, tf.float32)))


def mlp_task(dtype: str = "float32", batch_size: int = 32) -> Task:
    """Return the MLP for the trainer, which `sweep.yaml` names."""
    work = mlp(smoke=False)
    weights = [tf.Variable(weight.astype(dtype)) for weight in work.weights]
    return Task(two_stages(weights), (work.features, work.labels), batch_size)


def two_stages(weights: Sequence[tf.Variable]) -> list[Callable[..., Any]]:
    split = len(weights) // 4 * 2
    return [
        lambda x, labels: (dense_layers(tf.cast(x, weights[0].dtype), weights[:split], last=False), labels),
        lambda x, labels: cross_entropy(dense_layers(x, weights[split:], last=True), labels),
    ]
