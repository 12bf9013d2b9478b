"""Random ops that are given no seed follow the stage's."""

import types

import numpy as np
import pytest
import tensorflow as tf

from ipu_optim import ConfigWarning, ipu
from ipu_optim._compat.random_ops import following_seed
from ipu_optim.training import Task, TrainingError
from tests.training.tasks import assert_same_bits, run, saved_steps, stored
from tests.training.test_loop import SEQUENTIAL, scalar_task

SIZE = 256


def noisy():
    """With SGD at a rate of 1, each row of the weight goes down by the mean of what one op has drawn."""
    dropout, ones = tf.keras.layers.Dropout(0.5), lambda: tf.ones([SIZE])
    lazy = tf.keras.layers.Dense(1, name="lazy")  # Its initial values are drawn inside a stage.
    w = tf.Variable(tf.zeros([11, SIZE]), name="w")

    def first(x):
        return x, tf.stack([tf.nn.dropout(ones(), 0.5), ipu.rand_ops.dropout(ones(), 0.5)])

    def turn(i, _, latest):
        return i + 1, latest, tf.nn.dropout(ones(), 0.5)

    def last(x, early, training):
        drawn = [
            *tf.while_loop(lambda i, *_: i < 2, turn, (0, ones(), ones()), maximum_iterations=2)[1:],
            tf.nn.dropout(ones(), 0.5),
            dropout(ones(), training=training),
            tf.cond(x[0] > 0, lambda: tf.nn.dropout(ones(), 0.5), ones),
            1 + tf.random.normal([SIZE]),
            1 + tf.random.truncated_normal([SIZE]),
            2 * tf.cast(tf.random.uniform([SIZE], 0, 2, tf.int32), tf.float32),
            2 * tf.cast(tf.random.categorical(tf.zeros([1, 2]), SIZE, tf.int32)[0], tf.float32),
        ]
        return tf.reduce_sum(w * tf.concat([early, tf.stack(drawn)], 0)) + tf.reduce_sum(lazy(x[None]))

    return Task([first, lambda x, early: (x, early), last], np.ones(8, np.float32), 1, pipeline_options=SEQUENTIAL)


@pytest.mark.filterwarnings("error::ipu_optim.ConfigWarning", "error::ipu_optim.IpuWarning")
@pytest.mark.representatives(1)
@pytest.mark.parametrize("replicas", [2, 1])
def test_they_are_independent_and_a_resumed_run_draws_the_same(tmp_path, replicas):
    options = {"optimizer": "sgd", "learning_rate": 1.0, "replicas": replicas}
    whole = run(tmp_path / "whole", 4 // replicas, noisy, **options).weights
    for steps in 2 // replicas, 4 // replicas:
        run(tmp_path / "parts", steps, noisy, **options)
    assert_same_bits(stored(tmp_path / "parts"), stored(tmp_path / "whole"))
    assert set(whole) == {"w", "lazy/kernel", "lazy/bias"}

    sums = -replicas * whole["w"]  # Of four draws with mean 1 and variance about 1. Equal ones would give 16 for 4.
    np.testing.assert_allclose(sums.mean(1), 4, atol=0.5)
    np.testing.assert_allclose(sums.var(1), 4, atol=1.6)
    np.testing.assert_allclose(np.corrcoef(sums), np.eye(len(sums)), atol=0.25)


def test_a_run_whose_ops_cannot_follow_the_seed_is_not_resumed(tmp_path):
    task = scalar_task(tf.function(lambda h: tf.nn.dropout(h, 0.5), autograph=False))
    with pytest.warns(ConfigWarning, match="cannot be resumed"):
        run(tmp_path, 1, task)
    with pytest.raises(TrainingError, match=r"Resuming from step 1 .*\(RandomUniform\).*`seed`"):
        run(tmp_path, 2, task)
    assert saved_steps(tmp_path) == [1]


def test_the_sdks_dropout_becomes_the_op_that_takes_a_seed():
    ops = types.ModuleType("gen_poprand_ops")
    ops.ipu_dropout = ops.ipu_dropout_no_ref = lambda input, rate, name=None: tf.zeros([2], tf.int32)
    ops.ipu_dropout_with_seed = ops.ipu_dropout_with_seed_no_ref = lambda input, seed, rate, name=None: seed
    sdk = types.SimpleNamespace(rand_ops=types.SimpleNamespace(gen_poprand_ops=ops))

    @tf.function(autograph=False)
    def seeds(seed):
        with following_seed(seed, sdk):
            inside = [ops.ipu_dropout(1.0, rate=0.5), ops.ipu_dropout_no_ref(1.0, rate=0.5)]
        return tf.stack([*inside, ops.ipu_dropout(1.0, rate=0.5)])

    first, second, outside = seeds(tf.constant([3, 7])).numpy().tolist()
    assert (first[0] != second[0], first[1], second[1], outside) == (True, 7, 7, [0, 0])
