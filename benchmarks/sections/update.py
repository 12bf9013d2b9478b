"""How long does one update of a transformer take?"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Iterator, Sequence

import numpy as np
import tensorflow as tf

import ipu_optim
from benchmarks import by_hand, device, peers, workloads
from benchmarks.timing import Contestant, Effort, Table, race
from ipu_optim.benchmarking import reporting


def ours(work: workloads.Update, on_backend: bool = True) -> Contestant:
    def build() -> tuple[device.Program, Sequence[tf.Variable]]:
        weights, gradients = ([tf.Variable(x) for x in arrays] for arrays in (work.weights, work.scaled_gradients))
        options: dict[str, Any] = {"epsilon": work.epsilon, "loss_scale": work.loss_scale, "clip_norm": work.clip_norm}
        optimizer = ipu_optim.adam(learning_rate=workloads.RATE, skip_nonfinite=True, **options).optimizer()
        optimizer.scale_loss(tf.constant(0.0))  # It refuses gradients unless it has scaled a loss.
        return lambda: optimizer.apply_gradients([(g.read_value(), w) for g, w in zip(gradients, weights)]), weights

    return device.contestant(1, build) if on_backend else by_hand.as_function(build)


def memory_traffic(work: workloads.Update) -> Contestant:
    """Only move the bytes that any such update must: read the gradient twice, and rewrite the weight, `m` and `v`."""
    cores = reporting.cores()
    size, pool = sum(weight.size for weight in work.weights) // cores, ThreadPoolExecutor(cores)
    shares = [[np.ones(size, np.float32) for _ in range(4)] for _ in range(cores)]

    def move(share: list[np.ndarray]) -> None:
        gradient, *state = share
        np.vdot(gradient, gradient)
        for array in state:
            np.multiply(array, 1, out=array)
        np.vdot(gradient, gradient)

    return Contestant(lambda: list(pool.map(move, shares)), None)


def run(effort: Effort) -> Iterator[Table]:
    work = workloads.bert_update(effort.smoke)
    on_fallback = ipu_optim.backend() == "cpu"  # There the hand-written update is a plain tf.function, so ours is too.
    plain = partial(ours, work, on_backend=not on_fallback)
    variants = {f"{workloads.OURS}, under the fallback's IPUStrategy": partial(ours, work)}
    builders: dict[str, Any] = {
        workloads.OURS: plain,
        **(variants if on_fallback else {}),
        "hand-written TensorFlow": lambda: by_hand.update(work),
        **peers.builders("update", work, effort),
        "the host's memory bandwidth": lambda: memory_traffic(work),
    }
    size = f"{sum(weight.size for weight in work.weights):,} parameters in {len(work.weights)} tensors"
    yield race(
        f"One Adam update with unscale, finite check and global clip: {size}", builders, effort, initial=work.weights
    )
