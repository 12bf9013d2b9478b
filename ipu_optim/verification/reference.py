"""The built-in optimizers in NumPy, in float64. They share no code with the optimizers that they check.

Each takes one weight and its options, and is sent a rate and a gradient for every update.
"""

from __future__ import annotations

import itertools
from typing import Any, Callable, Generator, Iterable, Tuple

import numpy as np
from numpy.linalg import norm

Trajectory = Generator[np.ndarray, Tuple[float, np.ndarray], None]


def _sgd(w: np.ndarray) -> Trajectory:
    while True:
        rate, g = yield w
        w = w - rate * g


def _sgdm(w: np.ndarray, momentum: float = 0.9) -> Trajectory:
    velocity = np.zeros_like(w)
    while True:
        rate, g = yield w
        velocity = momentum * velocity + g
        w = w - rate * velocity


def _adagrad(w: np.ndarray) -> Trajectory:
    squares = np.full_like(w, 0.1)
    while True:
        rate, g = yield w
        squares = squares + g**2
        w = w - rate * g / np.sqrt(squares)


def _rmsprop(w: np.ndarray) -> Trajectory:
    mean_square = np.ones_like(w)
    while True:
        rate, g = yield w
        mean_square = 0.9 * mean_square + 0.1 * g**2
        w = w - rate * g / np.sqrt(mean_square + 1e-10)


def _with_moments(w: np.ndarray, direction: Callable[..., np.ndarray]) -> Trajectory:
    """Step by `direction(w, g, m, v, share1, share2)`, where the shares are `1 - beta ** t`."""
    m = v = np.zeros_like(w)
    for t in itertools.count(1):
        rate, g = yield w
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        w = w - rate * direction(w, g, m, v, 1 - 0.9**t, 1 - 0.999**t)


def _adamw(w: np.ndarray, weight_decay: float = 0.0, epsilon: float = 1e-8) -> Trajectory:
    return _with_moments(w, lambda w, g, m, v, a, b: np.sqrt(b) / a * m / (np.sqrt(v) + epsilon) + weight_decay * w)


def _adam(w: np.ndarray) -> Trajectory:
    return _adamw(w)


def _adaml(w: np.ndarray) -> Trajectory:
    return _with_moments(w, lambda w, g, m, v, a, b: m / (np.sqrt(v) + 1e-6))


def _nadam(w: np.ndarray) -> Trajectory:
    return _with_moments(w, lambda w, g, m, v, a, b: np.sqrt(b) / a * (0.9 * m + 0.1 * g) / (np.sqrt(v) + 1e-8))


def _lamb(w: np.ndarray, weight_decay: float = 0.0) -> Trajectory:
    def direction(w: np.ndarray, g: np.ndarray, m: np.ndarray, v: np.ndarray, a: float, b: float) -> np.ndarray:
        u = m / a / (np.sqrt(v / b) + 1e-6) + weight_decay * w
        return u * norm(w) / norm(u)

    return _with_moments(w, direction)


def _lars(w: np.ndarray, weight_decay: float = 0.0, trust_coefficient: float = 0.001) -> Trajectory:
    velocity = np.zeros_like(w)
    while True:
        rate, g = yield w
        u = g + weight_decay * w
        velocity = 0.9 * velocity + rate * trust_coefficient * norm(w) / norm(u) * u
        w = w - velocity


def _lion(w: np.ndarray, weight_decay: float = 0.0) -> Trajectory:
    m = np.zeros_like(w)
    while True:
        rate, g = yield w
        w, m = w - rate * (np.sign(0.9 * m + 0.1 * g) + weight_decay * w), 0.99 * m + 0.01 * g


def _adafactor(w: np.ndarray, weight_decay: float = 0.0, min_dim_size_to_factor: int = 128) -> Trajectory:
    """Of the weights that can be factored, this knows only matrices."""
    v = np.zeros_like(w)
    for t in itertools.count(1):
        rate, g = yield w
        v = v + t**-0.8 * (g**2 + 1e-30 - v)
        factored = w.ndim == 2 and min(w.shape) >= min_dim_size_to_factor
        u = g / np.sqrt(np.outer(v.sum(1), v.sum(0)) / v.sum() if factored else v)
        size, length = np.sqrt(np.mean(w**2)), np.sqrt(np.mean(u**2))
        w = w - rate * (max(size, 1e-3) * u / max(length, 1) + weight_decay * w)


def _muon(w: np.ndarray, weight_decay: float = 0.0) -> Trajectory:
    def for_others(w: np.ndarray, g: np.ndarray, m: np.ndarray, v: np.ndarray, a: float, b: float) -> np.ndarray:
        return m / a / (np.sqrt(v / b) + 1e-8) + weight_decay * w

    if w.ndim != 2:
        yield from _with_moments(w, for_others)
    velocity = np.zeros_like(w)
    while True:
        rate, g = yield w
        velocity = 0.95 * velocity + g
        left, values, right = np.linalg.svd(g + 0.95 * velocity, full_matrices=False)
        values = values / max(float(norm(values)), 1e-7 / 0.05)
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        w = w - rate * (np.sqrt(max(1, w.shape[1] / w.shape[0])) * (left * values) @ right + weight_decay * w)


def _schedule_free_adamw(w: np.ndarray, weight_decay: float = 0.0) -> Trajectory:
    x, z, v, largest, total = w, w, np.zeros_like(w), 0.0, 0.0
    for t in itertools.count(1):
        rate, g = yield w
        v, largest = 0.999 * v + 0.001 * g**2, max(largest, rate)
        z, total = z - rate * (g / (np.sqrt(v / (1 - 0.999**t)) + 1e-8) + weight_decay * w), total + largest**2
        x = x + (z - x) * (largest**2 / total if total else 0)
        w = 0.9 * x + 0.1 * z


FORMULAS: dict[str, Callable[..., Trajectory]] = {
    formula.__name__[1:]: formula
    for formula in (
        *(_adafactor, _adagrad, _adam, _adaml, _adamw, _lamb, _lars, _lion, _muon, _nadam, _rmsprop),
        *(_schedule_free_adamw, _sgd, _sgdm),
    )
}


def trained(name: str, weight: Any, updates: Iterable[tuple[float, Any]], **options: Any) -> np.ndarray:
    """Return one weight after the updates, each a rate and a true gradient."""
    trajectory = FORMULAS[name](np.asarray(weight, np.float64), **options)
    result = next(trajectory)
    for rate, gradient in updates:
        result = trajectory.send((rate, np.asarray(gradient, np.float64)))
    return result
