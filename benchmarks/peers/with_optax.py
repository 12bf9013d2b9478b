"""optax: each run is one compiled call that donates its state, with the data already in JAX's memory."""

from __future__ import annotations

from typing import Any, Callable

import jax
import jax.numpy as jnp
import optax

from benchmarks import workloads
from benchmarks.timing import Contestant


def _contestant(step: Callable[..., Any], optimizer: Any, initial: Any, data: Any) -> Contestant:
    weights, data = [jnp.array(weight) for weight in initial], jax.device_put(data)
    carried, compiled = [(weights, optimizer.init(weights))], jax.jit(step, donate_argnums=0)

    def run() -> None:
        carried[0] = jax.block_until_ready(compiled(carried[0], data))

    return Contestant(run, lambda: carried[0][0])


def _applied(optimizer: Any, carried: Any, gradients: Any) -> Any:
    weights, state = carried
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(weights, updates), state


def update(work: workloads.Update) -> Contestant:
    adam = optax.adam(workloads.RATE, eps=work.corrected_epsilon)
    chain = optax.chain(optax.scale(1 / work.loss_scale), optax.clip_by_global_norm(work.clip_norm), adam)
    optimizer = optax.apply_if_finite(chain, max_consecutive_errors=50)
    return _contestant(lambda c, g: _applied(optimizer, c, g), optimizer, work.weights, work.scaled_gradients)


def training(work: workloads.Training) -> Contestant:
    """Scan over micro-batches. `optax.MultiSteps` would compute an update for each of them."""

    def loss(weights: Any, x: Any, labels: Any) -> Any:
        for kernel, bias in zip(weights[:-2:2], weights[1:-2:2]):
            x = jax.nn.relu(x @ kernel + bias)
        logits = x @ weights[-2] + weights[-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean() / work.count

    def one_update(carried: Any, window: Any) -> Any:
        def add(sums: Any, batch: Any) -> Any:
            return jax.tree.map(jnp.add, sums, jax.grad(loss)(carried[0], *batch)), None

        sums, _ = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, carried[0]), window)
        adam = optax.adam(workloads.RATE, eps=work.corrected_epsilon(carried[1][0].count + 1))
        return _applied(adam, carried, sums), None

    def step(carried: Any, data: Any) -> Any:
        return jax.lax.scan(one_update, carried, data)[0]

    return _contestant(step, optax.adam(workloads.RATE), work.weights, work.windows())
