"""Keras 3 on TensorFlow. XLA helps some of its programs and hurts others, so both forms run."""

from __future__ import annotations

import keras
import tensorflow as tf

from benchmarks import workloads
from benchmarks.timing import Contestant

if not keras.__version__.startswith("3."):
    raise ImportError(f"this is Keras {keras.__version__}")


def update(work: workloads.Update, jit_compile: bool) -> Contestant:
    weights = [keras.Variable(weight) for weight in work.weights]
    gradients = [tf.Variable(gradient) for gradient in work.scaled_gradients]
    adam = keras.optimizers.Adam(workloads.RATE, epsilon=work.epsilon, global_clipnorm=work.clip_norm)
    optimizer = keras.optimizers.LossScaleOptimizer(adam, initial_scale=work.loss_scale, dynamic_growth_steps=2**30)
    optimizer.build(weights)

    @tf.function(jit_compile=jit_compile)
    def run() -> None:
        optimizer.apply([gradient.read_value() for gradient in gradients], weights)

    return Contestant(run, lambda: weights)


def training(work: workloads.Training, jit_compile: bool) -> Contestant:
    """Call the function that `fit` would, without the cost of starting `fit` for each run."""
    *hidden, classes = (len(bias) for bias in work.weights[1::2])
    layers = [*(keras.layers.Dense(width, "relu") for width in hidden), keras.layers.Dense(classes)]
    model = keras.Sequential([keras.Input(work.features.shape[1:]), *layers])
    model.set_weights(work.weights)
    model.compile(
        keras.optimizers.Adam(workloads.RATE, epsilon=work.epsilon, gradient_accumulation_steps=work.count),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        steps_per_execution=work.count * work.updates,
        jit_compile=jit_compile,
    )
    model.optimizer.build(model.trainable_variables)
    model.make_train_function()
    batches = iter(work.dataset())
    return Contestant(lambda: model.train_function(batches), model.get_weights)
