"""How fast is an accumulating `fit` under an `IPUStrategy`, beside stock Keras 3's?"""

from __future__ import annotations

import functools
from typing import Any, Iterator

import tensorflow as tf

import ipu_optim
from benchmarks import device, workloads
from benchmarks.timing import Contestant, Effort, Table, Unavailable, race

keras = tf.keras


def run(effort: Effort) -> Iterator[Table]:
    work = workloads.mlp(effort.smoke, updates=32)
    builders = {
        "accumulating, Keras's Adam": functools.partial(on_the_device, work, stages=False, factory=False),
        "accumulating, a factory": functools.partial(on_the_device, work, stages=False, factory=True),
        "two stages, Keras's Adam": functools.partial(on_the_device, work, stages=True, factory=False),
        "two stages, a factory": functools.partial(on_the_device, work, stages=True, factory=True),
        "stock Keras 3": functools.partial(_stock, work, jit_compile=False),
        "stock Keras 3, XLA": functools.partial(_stock, work, jit_compile=True),
    }
    yield race(
        f"model.fit on an MLP with Adam: {work.count} micro-batches of {work.micro_batch}",
        builders,
        effort,
        initial=work.weights,
        tolerance=0.1,  # Over many updates, a ReLU that rounding has switched moves some weights apart.
        updates=work.updates,
        examples=work.examples,
        notes=[f"A run is one call of `fit`, with one execution of {work.updates} updates."],
    )


def _model(work: workloads.Training) -> Any:
    *hidden, classes = (len(bias) for bias in work.weights[1::2])
    layers = [*(keras.layers.Dense(width, "relu") for width in hidden), keras.layers.Dense(classes)]
    model = keras.Sequential([keras.Input(work.features.shape[1:]), *layers])
    model.set_weights(work.weights)
    return model


def _fit(model: Any, optimizer: Any, work: workloads.Training, replicas: int = 1, **options: Any) -> Any:
    steps, loss = work.count * work.updates, keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, steps_per_execution=steps, **options)
    return functools.partial(model.fit, work.dataset(), steps_per_epoch=steps * replicas, shuffle=False, verbose=0)


def on_the_device(
    work: workloads.Training, stages: bool, factory: bool, replicas: int = 1, **options: Any
) -> Contestant:
    ipus = replicas * (2 if stages else 1)
    device.configure(ipus)
    with ipu_optim.ipu.ipu_strategy.IPUStrategy().scope():
        model = _model(work)
        if stages:
            model.set_pipeline_stage_assignment([0, *[1] * (len(model.layers) - 1)])
        setter = model.set_pipelining_options if stages else model.set_gradient_accumulation_options
        setter(work.count, gradient_accumulation_reduction_method="sum" if factory else "mean")
        ours = ipu_optim.adam(workloads.RATE, epsilon=work.epsilon)
        optimizer = ours.keras_optimizer() if factory else keras.optimizers.Adam(workloads.RATE, epsilon=work.epsilon)
        return Contestant(
            _fit(model, optimizer, work, replicas, **options), model.get_weights, ipus, lambda: device.configure(ipus)
        )


def _stock(work: workloads.Training, jit_compile: bool) -> Contestant:
    if not hasattr(keras, "ops"):
        raise Unavailable("this is Keras 2")
    model = _model(work)
    adam = keras.optimizers.Adam(workloads.RATE, epsilon=work.epsilon, gradient_accumulation_steps=work.count)
    return Contestant(_fit(model, adam, work, jit_compile=jit_compile), model.get_weights)
