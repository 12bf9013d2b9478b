"""The device's seed decides what a program draws, and each replica draws its own numbers."""

import numpy as np
import pytest
import tensorflow as tf

from ipu_optim import ipu
from ipu_optim._compat.keras import keras
from tests.cpu.float16 import Device
from tests.cpu.programs import on_replicas

dropout, ONES = ipu.rand_ops.dropout, np.ones(4096, np.float32)


@pytest.mark.parametrize("identical", [False, True])
def test_the_ipu_seed_repeats_a_run_and_each_replica_has_its_own_masks(identical, mode):
    def masks():
        ipu.utils.reset_ipu_seed(5, experimental_identical_replicas=identical)
        return on_replicas(mode, dropout, np.ones((4, 64)), 2)

    first = masks()
    assert np.array_equal(first, masks())
    assert not np.array_equal(first[0, 0], first[1, 0])
    assert np.array_equal(first[0, 0], first[0, 1]) == identical


def test_identical_replicas_share_their_masks_beside_variables_that_differ():
    last = tf.Variable(tf.zeros(64), trainable=False)
    ipu.utils.reset_ipu_seed(5, experimental_identical_replicas=True)
    masks = on_replicas("function", lambda x: dropout(last.assign(x)), np.ones((2, 64)), 2)
    assert np.array_equal(*masks[0]) and set(masks.flat) == {0, 2}


def draws(x):
    """Each has a mean of 1."""
    return [
        dropout(x),
        dropout(x),
        tf.nn.dropout(x, 0.5, seed=3),
        tf.random.normal(x.shape, 1),
        tf.cast(tf.random.truncated_normal(x.shape, 1, dtype=tf.float16), tf.float32),
        tf.cast(tf.random.uniform(x.shape, 0, 3, tf.int32), tf.float32),
        tf.cast(tf.random.categorical([[0.0, 0.0, 0.0]], len(ONES), tf.int32)[0], tf.float32),
        tf.function(lambda: tf.random.uniform(x.shape, 0, 2), jit_compile=True)(),
    ]


def test_the_ipu_seed_reaches_each_random_op_of_a_program_that_is_built_already(mode):
    with Device(mode) as device:
        run = device.program(draws, ONES)

        def after(seed):
            ipu.utils.reset_ipu_seed(seed)
            return np.array([run(), run()])

        assert np.all(np.any(np.array(run()) != run(), axis=1))
        first, other = after(1), after(2)
        np.testing.assert_array_equal(after(1), first)
    np.testing.assert_allclose(first.mean(axis=2), 1, atol=4 / 64)
    rows = np.concatenate([first, other]).reshape(-1, len(ONES))
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 5 / 64


def test_it_reaches_dropout_outside_a_program():
    with Device("graph") as device:
        mask = dropout(ONES)
        masks = [(ipu.utils.reset_ipu_seed(seed), device.read(mask))[1] for seed in (1, 1, 2)]
    assert np.array_equal(masks[0], masks[1]) and not np.array_equal(masks[0], masks[2])


def test_until_it_is_set_tensorflows_seeds_repeat_a_program():
    def drawn(seed):
        with Device("graph") as device:
            return device.program(lambda x: tf.nn.dropout(x, 0.5, seed=seed), ONES)()

    assert np.array_equal(drawn(1), drawn(1))
    assert not np.array_equal(drawn(1), drawn(2))
    assert not np.array_equal(drawn(None), drawn(None))


@pytest.mark.parametrize("identical", [False, True])
def test_keras_draws_a_mask_for_each_replica(identical):
    ipu.utils.reset_ipu_seed(1, experimental_identical_replicas=identical)
    layer = keras.layers.Dropout(0.5, seed=1)
    masks = on_replicas("function", lambda x: layer(x, training=True), np.ones((4, 1024)), 2)
    assert np.mean(masks[0] != masks[1]) == pytest.approx(0.5, abs=0.07)
    assert np.mean(masks[:, 0] != masks[:, 1]) == (0 if identical else pytest.approx(0.5, abs=0.07))
