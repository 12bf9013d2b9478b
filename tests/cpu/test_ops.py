"""The ops that models use, against NumPy."""

import math

import numpy as np
import pytest
import tensorflow as tf

from ipu_optim import ipu
from tests.cpu.programs import on_replicas, refused, v1

norms, dropout = ipu.normalization_ops, ipu.rand_ops.dropout


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize(
    ("norm", "options", "groups"),
    [
        (norms.layer_norm, {}, [[0, 1, 2, 3]]),
        (norms.instance_norm, {}, [[0], [1], [2], [3]]),
        (norms.group_norm, {}, [[0, 2], [1, 3]]),
        (norms.group_norm, {"strided_channel_grouping": False}, [[0, 1], [2, 3]]),
    ],
)
def test_norms(norm, options, groups, axis):
    x = np.random.RandomState(0).randn(2, 3, 5, 4).astype("f")
    gamma, expected = np.float32([1, 2, 3, 4]), np.empty_like(x)
    for group in groups:
        part = x[..., group]
        mean, variance = part.mean((1, 2, 3), keepdims=True), part.var((1, 2, 3), keepdims=True)
        expected[..., group] = (part - mean) / np.sqrt(variance + 1.53e-5) * gamma[group] + 0.5
    initializers = {"gamma": v1.constant_initializer(gamma), "beta": v1.constant_initializer(0.5)}
    with tf.Graph().as_default(), v1.Session() as session:
        y = norm(np.moveaxis(x, -1, axis), channels_axis=axis, param_initializers=initializers, scope="n", **options)
        session.run(v1.global_variables_initializer())
        assert [variable.name for variable in v1.trainable_variables()] == ["n/beta:0", "n/gamma:0"]
        np.testing.assert_allclose(np.moveaxis(session.run(y), axis, -1), expected, atol=1e-5)


@pytest.mark.parametrize("factor", [1, 2])
def test_embedding_lookup_has_a_dense_gradient(factor):
    values, ids = np.arange(8, dtype="f").reshape(4, 2), np.int32([3, 0, 3])
    table = tf.Variable(values)
    with tf.GradientTape() as tape:
        rows = ipu.embedding_ops.embedding_lookup(table, ids, serialization_factor=factor)
    assert rows.numpy().tolist() == values[ids].tolist()
    assert tape.gradient(rows, table).numpy().tolist() == [[1, 1], [0, 0], [0, 0], [2, 2]]


def test_dropout_keeps_the_mean_and_its_gradient_has_the_same_mask():
    x = tf.ones([100, 100])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = dropout(x, 0.75, seed=[1, 2])
    assert set(np.unique(y)) == {0, 4}
    assert np.mean(y) == pytest.approx(1, abs=0.05)
    assert np.array_equal(tape.gradient(y, x), y)
    assert np.array_equal(dropout(x, 0.75, seed=[1, 2]), y)
    assert np.ptp(dropout(x, noise_shape=[100, 1]).numpy(), axis=1).max() == 0


def test_gelu_is_approximate_by_default():
    assert ipu.nn_ops.gelu(tf.constant(1.0)).numpy() == pytest.approx((1 + math.tanh(0.7978846 * 1.044715)) / 2)
    assert ipu.nn_ops.gelu(tf.constant(1.0), False).numpy() == pytest.approx((1 + math.erf(0.5**0.5)) / 2)


def test_an_outlined_function_takes_tensors_and_changes_no_value(mode):
    for outline in (ipu.outlined_function, ipu.outlined_function(unique_sharding=True)):
        function = outline(lambda x, y: x * tf.cast(y, x.dtype) + y.shape.rank)
        assert on_replicas(mode, lambda x, f=function: tf.gradients(f(x * x, 3), x)[0], [2], 1).tolist() == [12]


def test_bad_arguments():
    x = tf.ones([2, 3, 4])
    for call, message in [
        (lambda: dropout(x, 1.0), "less than 1"),
        (lambda: dropout(x, noise_shape=[2, 2, 4]), "noise_shape"),
        (lambda: dropout(x, seed=1), "two integers"),
        (lambda: norms.group_norm(x, 3), "divisor of the 4 channels"),
        (lambda: norms.layer_norm(x, 0), "1 or the last"),
        (lambda: ipu.embedding_ops.embedding_lookup(x, [0], 3), "divisor of the 2 rows"),
    ]:
        with refused(ValueError, message):
            call()
