"""Batch normalization with float16 weights."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from ipu_optim._compat.keras import keras
from ipu_optim.cpu._compat import batch_norm
from tests.cpu.float16 import compute, half
from tests.harness import Runner


@pytest.fixture(autouse=True)
def as_installed():
    batch_norm.accept_float16_weights()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_results_and_gradients_have_the_weights_dtype(dtype, mode):
    x = np.float16(np.random.RandomState(0).randn(4, 2, 2, 3))
    with Runner(mode) as runner:
        scale, offset = (tf.Variable(np.array(each, dtype)) for each in ([1, 2, 3], [0, 1, -1]))

        def program():
            y, mean, variance = tf.compat.v1.nn.fused_batch_norm(x, scale, offset)
            return [y, mean, variance, *tf.gradients(y * x, scale)]

        y, *others = runner.compile(program, 1)()

    rows = np.float64(x).reshape(-1, 3)
    normal = (rows - rows.mean(0)) / np.sqrt(rows.var(0) + 0.001)
    assert_allclose(y.reshape(-1, 3), normal * [1, 2, 3] + [0, 1, -1], atol=5e-3)
    assert_allclose(others, [rows.mean(0), rows.var(0, ddof=1), (normal * rows).sum(0)], rtol=2e-3)
    assert [each.dtype for each in others] == [dtype] * 3


def test_batch_normalization_casts_its_scale_and_not_its_statistics():
    def normalized(statistics):
        def program(x):
            mean, variance, offset = (tf.constant(each, statistics) for each in (1.0, 4.0, 0.5))
            return tf.nn.batch_normalization(x, mean, variance, offset, tf.constant(3.0), 0)

        return compute(program, half(1, 5))

    assert normalized(tf.float16).tolist() == [0.5, 6.5]
    with pytest.raises(TypeError, match="batchnorm normalizes float16 values with a float32 variance"):
        normalized(tf.float32)


@pytest.mark.parametrize(("policy", "weights"), [("float16", "float16"), ("mixed_float16", "float32")])
@pytest.mark.parametrize("shape", [(8, 3), (2, 2, 2, 3)])
def test_the_keras_layer_has_its_policys_weights(policy, weights, shape):
    x = np.float16(np.random.RandomState(0).randn(8, 3))
    layer = keras.layers.BatchNormalization(momentum=0.5, dtype=keras.mixed_precision.Policy(policy))
    layer.build(shape)
    y = compute(lambda x: layer(x, training=True), x.reshape(shape))
    assert [each.dtype for each in layer.get_weights()] == [weights] * 4
    assert_allclose(y.reshape(8, 3), (x - x.mean(0)) / np.sqrt(x.var(0) + 0.001), atol=1e-2)
    assert_allclose(layer.get_weights()[2], x.mean(0) / 2, atol=2e-3)
