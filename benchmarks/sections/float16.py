"""What does float16 cost the fallback, under a CPU's arithmetic and under an IPU's?"""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any, Callable, Iterator, NamedTuple, Sequence
from unittest import mock

import numpy as np
import tensorflow as tf

import ipu_optim
from benchmarks import workloads
from benchmarks.timing import Disagreement, Effort, Table, summary

_TOLERANCE = 0.02
"""How far a case's loss may be from float32's after the first run, as a share."""


class Case(NamedTuple):
    dtype: str = "float16"
    arithmetic: str = "ipu"
    gradient_dtype: str = "float32"
    stochastic: bool = False
    counted: bool = False


_CASES = {
    "float32": Case(dtype="float32"),
    "float16": Case(),
    "float16, and float16 accumulators": Case(gradient_dtype="float16"),
    "float16, rounded stochastically": Case(stochastic=True),
    "float16, counting lost values": Case(counted=True),
    "float16 with a CPU's arithmetic": Case(arithmetic="cpu"),
}


class Model(NamedTuple):
    work: workloads.Training
    first: Callable[[tf.Tensor, Sequence[tf.Variable]], tf.Tensor]
    second: Callable[[tf.Tensor, Sequence[tf.Variable]], tf.Tensor]


def _dense(work: workloads.Training) -> Model:
    return Model(
        work,
        lambda x, weights: workloads.dense_layers(x, weights[:2], last=False),
        lambda x, weights: workloads.dense_layers(x, weights[2:], last=True),
    )


def _convolutional(smoke: bool) -> Model:
    side, channels = (4, 2) if smoke else (32, 32)
    random, weights = np.random.default_rng(0), []
    for shape in (3, 3, 3, channels), (3, 3, channels, channels), (3, 3, channels, 2 * channels), (2 * channels, 10):
        weights += [random.standard_normal(shape) * (2 / np.prod(shape[:-1])) ** 0.5, np.zeros(shape[-1])]
    data = workloads.training((side * side * 3, 10), micro_batch=8, count=4, updates=2)

    def layer(x: tf.Tensor, kernel: tf.Variable, bias: tf.Variable, stride: int) -> tf.Tensor:
        return tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, stride, "SAME"), bias))

    return Model(
        workloads.Training(weights, data.features, data.labels, data.micro_batch, data.count, data.updates),
        lambda x, w: layer(layer(tf.reshape(x, [-1, side, side, 3]), w[0], w[1], 1), w[2], w[3], 1),
        lambda x, w: workloads.dense_layers(tf.reduce_mean(layer(x, w[4], w[5], 2), [1, 2]), w[6:], last=True),
    )


def run(effort: Effort) -> Iterator[Table]:
    if ipu_optim.backend() != "cpu":
        yield Table("float16 on the fallback", ["Left out, since the SDK is in use. Set IPU_OPTIM_BACKEND=cpu."], [])
        return
    yield _race("a convolutional network", _convolutional(effort.smoke), effort)
    if not effort.smoke:
        yield _race("an MLP 512-512-512-10", _dense(workloads.training((512, 512, 512, 10), 128, 8, 2)), effort)
        yield _race("an MLP 784-256-128-64-32-10", _dense(workloads.mlp(smoke=False, updates=4)), effort)


def _race(name: str, model: Model, effort: Effort) -> Table:
    cases = list(_CASES.items())[: 2 if effort.smoke else None]
    work, runs = model.work, {title: _program(model, case) for title, case in cases}
    losses = {title: run_once() for title, run_once in runs.items()}
    for title, loss in losses.items():
        if not abs(loss / losses["float32"] - 1) <= _TOLERANCE:
            raise Disagreement(f"{name}: the loss of {title} is {loss}, and that of float32 {losses['float32']}.")
    seconds: dict[str, list[float]] = {title: [] for title in runs}
    for number in range(effort.rounds):
        for title in list(runs)[:: -1 if number % 2 else 1]:
            start = time.process_time()
            runs[title]()
            seconds[title].append((time.process_time() - start) / work.updates)
    rows = [{"name": title, **summary(np.array(each), np.array(seconds["float32"]))} for title, each in seconds.items()]
    note = "These are CPU times, of all threads together."
    return Table(f"float16 in {name}: {work.count} micro-batches of {work.micro_batch}", [note], rows)


def _program(model: Model, case: Case) -> Callable[[], float]:
    """Return a function that trains in two stages, and returns the last loss."""
    from ipu_optim.cpu import hooks

    ipu, work = ipu_optim.ipu, model.work
    function = ipu_optim.adam(
        learning_rate=workloads.RATE,
        gradient_accumulation_count=work.count,
        loss_scale=128,
        gradient_dtype=case.gradient_dtype,
        master_weights=False,
    )
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = 2
    config.floating_point_behaviour.esr = ipu.config.StochasticRoundingBehaviour["ON" if case.stochastic else "OFF"]
    strategy = ipu.ipu_strategy.IPUStrategy()
    with strategy.scope():
        weights = [tf.Variable(weight.astype(case.dtype)) for weight in work.weights]
        infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(work.dataset())
        infeed.initializer  # noqa: B018 (reading it starts the queue)
        outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue(ipu.ipu_outfeed_queue.IPUOutfeedMode.LAST)
    stages = [
        lambda x, labels: (model.first(tf.cast(x, case.dtype), weights), labels),
        lambda x, labels: workloads.cross_entropy(model.second(x, weights), labels),
    ]

    @tf.function(autograph=False)
    def train() -> None:
        queues = {"infeed_queue": infeed, "outfeed_queue": outfeed}
        ipu.pipelining_ops.pipeline(stages, repeat_count=work.updates, **queues, **function.pipeline_kwargs)

    def run_once() -> float:
        config.configure_ipu_system()
        counting: Any = hooks.counting_lost_values() if case.counted else contextlib.nullcontext()
        with mock.patch.dict(os.environ, IPU_OPTIM_ARITHMETIC=case.arithmetic), counting:
            strategy.run(train)
        return float(outfeed.dequeue()[0])

    return run_once
