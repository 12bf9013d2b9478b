"""One update, however the work is split and whichever front end makes it, for every optimizer."""

import random
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import ipu_optim
from ipu_optim import ipu, registry
from ipu_optim._compat.keras import keras
from tests import registered
from tests.harness import SEQUENTIAL, Runner, train
from tests.keras_optimizer.networks import LastTrained

factory = registered.factory

LAYERS, WIDTH, BATCH, UPDATES = 4, 3, 8, 3
RATES = [0.05, 0.02, 0.03]


class Problem(NamedTuple):
    """A small regression by a tanh network, and the options under which it is trained."""

    start: list
    x: np.ndarray
    y: np.ndarray
    options: dict

    @classmethod
    def draw(cls, rng):
        numbers = np.random.RandomState(rng.randrange(2**32))
        start = list(np.float32(numbers.randn(LAYERS, WIDTH, WIDTH)))
        x, y = np.float32(numbers.randn(2, BATCH * UPDATES, WIDTH))
        choices = {"clip_norm": 0.3, "clip_tensor_norm": 0.2, "clip_value": 0.1, "weight_decay": 0.1}
        options = {key: value for key, value in choices.items() if rng.random() < 0.4}
        return cls(start, x, y, {"learning_rate": lambda step: tf.gather(RATES, step), **options})

    def variables(self):
        return [tf.Variable(value, name=f"layer{i}") for i, value in enumerate(self.start)]


def forward(x, weights):
    for weight in weights:
        x = tf.tanh(x @ weight)
    return x


def mean_square(x, y):
    return tf.reduce_mean(tf.square(x - y))


def through_optimizer(function, problem, size):
    weights, optimizer = problem.variables(), function.optimizer()
    for x, y in zip(problem.x.reshape(-1, size, WIDTH), problem.y.reshape(-1, size, WIDTH)):
        optimizer.minimize(lambda x=x, y=y: mean_square(forward(tf.constant(x), weights), y))
    return np.array([weight.numpy() for weight in weights])


def through_pipeline(function, problem, size, replicas, stages, mode):
    with Runner(mode) as runner:
        weights = problem.variables()
        *early, last = np.array_split(range(LAYERS), stages)
        infeed = runner.infeed((problem.x.reshape(-1, size, WIDTH), problem.y.reshape(-1, size, WIDTH)))
        outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()

        def stage(layers):
            return lambda x, y: (forward(x, [weights[i] for i in layers]), y)

        def program():
            functions = [*map(stage, early), lambda x, y: mean_square(*stage(last)(x, y))]
            queues = {"infeed_queue": infeed, "outfeed_queue": outfeed}
            return ipu.pipelining_ops.pipeline(
                functions, repeat_count=UPDATES, pipeline_schedule=SEQUENTIAL, **queues, **function.pipeline_kwargs
            )

        runner.compile(program, replicas << (stages - 1).bit_length())()
        return np.array(runner.read(weights))


def through_keras(function, problem, size):
    layers = [keras.layers.Dense(WIDTH, "tanh", use_bias=False, name=f"layer{i}") for i in range(LAYERS)]
    model = keras.Sequential([keras.Input([WIDTH]), *layers])
    model.set_weights(problem.start)
    model.compile(optimizer=function.keras_optimizer(), loss="mse")
    last = LastTrained()
    model.fit(problem.x, problem.y, batch_size=size, shuffle=False, verbose=0, callbacks=[last])
    return last.weights.reshape(np.shape(problem.start))


def falling(first):
    return {"schedule": "cosine", "initial": first, "decay_steps": 4, "minimum": first / 10}


def fine_tuning(rng, factory):
    """Draw groups, and options that change."""
    groups = [
        {"match": "layer0", "start_step": rng.choice([1, 2]), "learning_rate_scale": 0.5},
        {"match": "layer2", "name": "other", "optimizer": rng.choice(["adam", "sgdm"]), "learning_rate": falling(0.02)},
    ]
    choices = {"clip_norm": falling(0.3), "l2_regularization": 0.05, "decay_with_rate": False, "skip_norm": 1000}
    own = [o.name for o in registry.own_options(factory.__name__) if o.name in ("momentum", "beta1") and o.parser]
    options = {key: value for key, value in choices.items() if rng.random() < 0.5}
    return {"groups": groups, "weight_decay": falling(0.05), **dict.fromkeys(own, falling(0.9)), **options}


@pytest.mark.representatives(1)
def test_any_scale_split_and_front_end_gives_the_same_weights(factory):
    rng = random.Random(factory.__name__)
    problem = Problem.draw(rng)
    check_splits(rng, factory, problem, ["graph", "function"])


@pytest.mark.representatives(1)
def test_and_so_it_does_with_groups_and_options_that_change(factory):
    rng = random.Random(f"{factory.__name__} in groups")
    problem = Problem.draw(rng)
    problem.options.update(fine_tuning(rng, factory))
    check_splits(rng, factory, problem, [rng.choice(["graph", "function"])])


def check_splits(rng, factory, problem, modes):
    whole = through_optimizer(factory(**problem.options), problem, BATCH)
    distance = np.abs(whole - problem.start).max()
    assert distance > 1e-4

    def check(run, replicas=None, **split):
        count = rng.choice([c for c in (1, 2, 4, 8) if c * (replicas or 1) <= BATCH])
        scale = rng.choice([1, 2.0 ** rng.randint(-10, 30), rng.uniform(1, 1000), {"growth_interval": 1}, falling(99)])
        function = factory(loss_scale=scale, gradient_accumulation_count=count, **problem.options)
        split.update({"replicas": replicas} if replicas else {})
        weights = run(function, problem, BATCH // count // (replicas or 1), **split)
        assert_allclose(weights, whole, rtol=0, atol=1e-3 * distance + 1e-6, err_msg=f"{function} {split}")

    check(through_optimizer)
    check(through_keras)
    for mode, replicas in zip(modes, rng.sample([1, 2, 4], 2)):
        check(through_pipeline, replicas, stages=rng.randint(2, LAYERS), mode=mode)


@pytest.mark.representatives(5)
@pytest.mark.parametrize(
    "name", ["Adadelta", "Adagrad", "Adam", "Ftrl", "GradientDescent", "ProximalAdagrad", "RMSProp"]
)
def test_a_registered_stock_optimizer_takes_its_own_steps(name, scratch_registry):
    stock = getattr(tf.compat.v1.train, f"{name}Optimizer")
    problem = Problem.draw(random.Random(name))
    weights, optimizer = problem.variables(), stock(0.1)
    for x, y in zip(problem.x.reshape(-1, BATCH, WIDTH), problem.y.reshape(-1, BATCH, WIDTH)):
        optimizer.minimize(lambda x=x, y=y: mean_square(forward(tf.constant(x), weights), y), var_list=weights)
    function = ipu_optim.register("stock")(lambda rate: stock(rate))(0.1, loss_scale=512, gradient_accumulation_count=2)
    ours = through_optimizer(function, problem, BATCH // 2)
    assert_allclose(ours, [weight.numpy() for weight in weights], rtol=0, atol=1e-5)


@pytest.mark.representatives(1)
def test_a_skipped_update_leaves_no_trace(factory, skipping):
    mode = ("graph", "function")[len(factory.__name__) % 2]

    def trained(gradients):
        function = factory(0.1, skip_nonfinite=True, master_weights=True, moving_average=0.5)
        return train(function, [gradients], mode, initial=[[1, -1]], dtype=tf.float16, replicas=2).w

    good = [[1, 2], [3, -1], [2, 2], [-1, 1]]
    assert_array_equal(trained([*good[:2], [1, 1], [np.inf, 1], *good[2:]]), trained(good))
