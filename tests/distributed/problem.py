"""A small regression that several processes share, and its answer in NumPy."""

import numpy as np

UPDATES, BATCH = 4, 8
"""Micro-batches per update, over all workers and replicas."""
OPTIONS = {"learning_rate": 0.05, "clip_norm": 4.0, "weight_decay": 0.01, "scale_learning_rate": "sqrt"}


def data(overflow_at=None):
    rng = np.random.RandomState(0)
    x, y = rng.randn(UPDATES * BATCH, 3).astype("f4"), rng.randn(UPDATES * BATCH).astype("f4")
    if overflow_at is not None:
        x[overflow_at] = np.inf
    return x, y


def initial(seed=0):
    rng = np.random.RandomState(100 + seed)
    return [rng.randn(3, 4).astype("f4"), rng.randn(4).astype("f4")]


def expected(replicas, overflow_at=None):
    """Momentum on the mean of `(x @ a @ b - y) ** 2`, as one process with whole batches would do it."""
    (a, b), velocity = [w.astype("f8") for w in initial()], [0, 0]
    for x, y in zip(*(np.split(values, UPDATES) for values in data(overflow_at))):
        if np.isfinite(x).all():
            error = 2 * (x @ a @ b - y) / BATCH
            gradients = [np.outer(x.T @ error, b), (x @ a).T @ error]
            shrink = min(1, OPTIONS["clip_norm"] / np.sqrt(sum((g**2).sum() for g in gradients)))
            velocity = [
                0.9 * v + shrink * g + OPTIONS["weight_decay"] * w for v, g, w in zip(velocity, gradients, (a, b))
            ]
            a, b = (w - OPTIONS["learning_rate"] * replicas**0.5 * v for w, v in zip((a, b), velocity))
    return np.concatenate([a.ravel(), b])
