"""Two models that share a loss scale which changes. Every true gradient is 1, and the rate is 1."""

import pytest
import tensorflow as tf

from ipu_optim import ConfigError, sgd
from tests.harness import Runner

GROWING = {"initial": 1, "growth_interval": 1}
STEPWISE = {"schedule": "stepwise", "boundaries": [0, 2, 4], "values": [1, 2, 8, 4]}


def by_pairs(optimizer, weight):
    return optimizer.compute_gradients(lambda: 1 * weight, [weight])


def by_tape(optimizer, weight):
    with tf.GradientTape() as tape:
        loss = optimizer.scale_loss(1 * weight)
    return [(tape.gradient(loss, weight), weight)]


def unscaled_by_keras_2(optimizer, weight):
    ((gradient, _),) = by_tape(optimizer, weight)
    return [(*getattr(optimizer, "get_unscaled_gradients", list)([gradient]), weight)]


@pytest.mark.representatives(3)
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("scale", ["auto", GROWING, STEPWISE], ids=["auto", "dynamic", "schedule"])
@pytest.mark.parametrize("gradients", [by_pairs, by_tape, unscaled_by_keras_2])
def test_both_gradients_are_taken_first(gradients, scale, traced, count):
    function, weights = sgd(1.0, loss_scale=scale, gradient_accumulation_count=count), [tf.Variable(0.0) for _ in "ab"]
    optimizer = function.keras_optimizer() if gradients is unscaled_by_keras_2 else function.optimizer()

    def both():
        for pairs in [gradients(optimizer, weight) for weight in weights]:
            optimizer.apply_gradients(pairs)

    run = tf.function(both, autograph=False) if traced else both
    for _ in range(4 * count):
        run()
    assert [weight.numpy() for weight in weights] == [-4, -4]


def test_one_model_goes_ahead_of_the_other():
    optimizer, a, b = sgd(1.0, loss_scale=GROWING).optimizer(), tf.Variable(0.0), tf.Variable(0.0)
    waiting = by_pairs(optimizer, b)
    for _ in range(3):
        optimizer.apply_gradients(by_pairs(optimizer, a))
    optimizer.apply_gradients(waiting)
    assert (a.numpy(), b.numpy()) == (-3, -1)


def test_both_updates_in_one_run_of_a_session():
    with Runner("graph") as runner:
        optimizer, weights = sgd(1.0, loss_scale=GROWING).optimizer(), [tf.Variable(0.0) for _ in "ab"]
        first, second = (optimizer.compute_gradients(1 * weight, [weight]) for weight in weights)
        with tf.control_dependencies([second[0][0]]):
            done = optimizer.apply_gradients(first)
        with tf.control_dependencies([done]):
            done = optimizer.apply_gradients(second)
        runner.read(tf.compat.v1.global_variables_initializer())
        for _ in range(4):
            runner.read(done)
        assert runner.read(weights) == [-4, -4]


def test_gradients_from_another_function_serve_one_model_only():
    optimizer, a, b = sgd(1.0, loss_scale=GROWING).optimizer(), tf.Variable(0.0), tf.Variable(0.0)
    gradient = tf.function(lambda weight: by_tape(optimizer, weight)[0][0])
    for _ in range(3):
        optimizer.apply_gradients([(gradient(a), a)])
    assert a.numpy() == -3
    with pytest.raises(ConfigError, match="in one function"):
        optimizer.apply_gradients([(gradient(b), b)])
