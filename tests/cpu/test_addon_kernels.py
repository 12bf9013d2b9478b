"""The kernels that Graphcore's addons call, against stock layers and NumPy."""

import textwrap

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import IpuWarning, ipu
from ipu_optim._compat.keras import keras
from ipu_optim.cpu._compat import qr
from ipu_optim.cpu._poplar import gen_popnn_ops as kernels
from tests.cpu.programs import refused, run_pipeline
from tests.shared import python

TIME, BATCH, FEATURES, UNITS = 4, 2, 3, 5
CELL = {"activation": "tanh", "recurrent_activation": "sigmoid", "num_channels": UNITS, "is_training": True}


def random(*shape):
    return tf.constant(np.random.RandomState(sum(shape)).randn(*shape), tf.float32)


def with_gradients(function, sources):
    with tf.GradientTape() as tape:
        results = function()
        loss = sum(tf.reduce_sum(result * random(*result.shape)) for result in results)
    return [*results, *tape.gradient(loss, sources)]


def time_major(x):
    return tf.transpose(x, [1, 0, 2])


@pytest.mark.parametrize("lengths", [None, [2, 4]])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("LSTM", {}), ("LSTM", {"activation": "relu"}), ("GRU", {"reset_after": False}), ("GRU", {"reset_after": True})],
)
def test_a_recurrent_kernel_is_the_stock_layer(kind, options, lengths):
    x, state = tf.Variable(random(BATCH, TIME, FEATURES)), [random(BATCH, UNITS), -random(BATCH, UNITS) / 2]
    layer = getattr(keras.layers, kind)(UNITS, return_sequences=True, return_state=True, **options)
    layer.build(x.shape)
    layer.supports_masking = True
    layer.set_weights([random(*weight.shape).numpy() / 2 for weight in layer.weights])
    mask = tf.sequence_mask(lengths or [TIME] * BATCH)

    def stock():
        outputs, _, *cell = layer(x, mask=mask, initial_state=state[: 1 + (kind == "LSTM")])
        return [outputs * tf.cast(mask, tf.float32)[..., None], *cell]

    def ours():
        kernel, recurrent, biases = map(tf.convert_to_tensor, layer.weights)
        biases = tf.stack(tf.split(biases, kernel.shape[1] // UNITS, -1))
        function, first = (kernels.popnn_lstm_layer, state) if kind == "LSTM" else (kernels.popnn_gru_layer, state[:1])
        arguments = {**CELL, **options, "seq_len": lengths}
        outputs, *cell, _ = function(time_major(x), *first, tf.concat([kernel, recurrent], 0), biases, **arguments)
        return [time_major(outputs), *cell]

    for found, expected in zip(*(with_gradients(each, [x, *layer.weights]) for each in (ours, stock))):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_attention_shrinks_the_update_gate():
    """With no weights, the update gate is a half and the candidate is 0."""
    zeros = tf.zeros([FEATURES + UNITS, 3 * UNITS]), tf.zeros([3, UNITS])
    scores = np.float32([[0, 0.5]] * TIME)
    outputs, _ = kernels.popnn_augru_layer(
        random(TIME, BATCH, FEATURES), tf.ones([BATCH, UNITS]), *zeros, **CELL, att_score=scores, seq_len=[4, 4]
    )
    np.testing.assert_allclose(outputs[..., 0], np.cumprod((1 - scores) / 2, 0))


@pytest.mark.representatives(1)
@pytest.mark.parametrize("dtype", [tf.float32, tf.float16])
def test_a_recurrent_kernel_trains_in_a_replicated_pipeline(mode, dtype):
    def loss(weight, x):
        kernel = tf.cast(weight * random(FEATURES + UNITS, 4 * UNITS), dtype)
        state, biases = tf.zeros([BATCH, UNITS], dtype), tf.zeros([4, UNITS], dtype)
        outputs, *_ = kernels.popnn_lstm_layer(tf.cast(x, dtype), state, state, kernel, biases, **CELL)
        return tf.reduce_sum(tf.cast(outputs, tf.float32))

    x, weight = random(TIME, BATCH, FEATURES).numpy(), tf.Variable(1.0)
    with tf.GradientTape() as tape:
        before = loss(weight, x)
    expected = [before, loss(weight - tape.gradient(before, weight) / 64, x)]
    (found,) = run_pipeline(
        mode,
        lambda weight: [lambda x: loss(weight, x), tf.identity],
        np.stack([x] * 4),
        ipus=4,
        runs=2,
        optimizer_function=ipu_optim.sgd(1 / 64),
    )
    np.testing.assert_allclose(found[:, 0], expected, rtol=1e-5 if dtype == tf.float32 else 2e-3)


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
def test_a_group_norm_in_training_and_in_inference(data_format, strided):
    x, gamma, beta = random(2, 3, 6).numpy(), random(6).numpy(), np.arange(6, dtype=np.float32)
    expected = np.empty_like(x)
    for group in np.arange(6).reshape(3, 2).T if strided else np.arange(6).reshape(2, 3):
        part = x[..., group]
        centered = part - part.mean((1, 2), keepdims=True)
        expected[..., group] = centered / np.sqrt(part.var((1, 2), keepdims=True) + 0.1) * gamma[group] + beta[group]
    if data_format == "NCHW":
        x, expected = x.swapaxes(1, 2), expected.swapaxes(1, 2)
    options = data_format, 0.1, 2, strided
    trained, *_ = kernels.popnn_group_norm_training(x, gamma, beta, *options)
    statistics = kernels.popnn_group_norm_statistics(x, *options)
    for found in trained, kernels.popnn_group_norm_inference(x, gamma, beta, *statistics, *options):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(("zero_unused", "expected"), [(False, [12, 13, -1, -1, 11]), (True, [12, 13, 0, 0, 11])])
def test_sequence_slice(zero_unused, expected):
    source = np.arange(10, 14)[:, None]
    found = ipu.slicing_ops.sequence_slice(-np.ones([5, 1], int), source, [2, 0, 1], [2, 0, 1], [0, 2, 4], zero_unused)
    assert found.numpy().ravel().tolist() == expected


def test_the_gradient_of_sequence_slice_is_the_copy_the_other_way():
    def gradient(zero_unused):
        source = tf.constant([10.0, 11.0, 12.0, 13.0])
        with tf.GradientTape() as tape:
            tape.watch(source)
            found = ipu.slicing_ops.sequence_slice(tf.zeros(3), source, [2], [1], [0], zero_unused) * [2, 3, 4]
        return tape.gradient(found, source).numpy().tolist()

    assert gradient(True) == [0, 2, 3, 0]
    with pytest.warns(IpuWarning, match="holds the values of src"):
        assert gradient(False) == [10, 2, 3, 13]


def test_an_orthogonal_initializer_in_float16():
    qr.accept_float16()
    found = tf.keras.initializers.Orthogonal()([3, 8], "float16")
    assert found.dtype == tf.float16
    np.testing.assert_allclose(np.float64(found) @ np.float64(found).T, np.eye(3), atol=2e-3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ipu.f8_ops.convert_to_f8([1.0], 0), NotImplementedError, "Use float16"),
        (lambda: ipu.op_util.get_activation_name(lambda x: x), TypeError, "by its name"),
        (
            lambda: kernels.popnn_group_norm_training(tf.ones([1, 2], "half"), random(2), random(2), "NHWC", 0.1, 1),
            TypeError,
            "gamma is float32 and inputs are float16",
        ),
    ],
)
def test_what_is_refused(call, error, message):
    with refused(error, message):
        call()


@pytest.mark.processes
def test_the_kernels_are_where_the_addons_look():
    script = """
        import ipu_optim
        ipu_optim.install()
        from tensorflow.compiler.plugin.poplar.ops import gen_popnn_ops
        from tensorflow.python.ipu.ops import op_util
        print(gen_popnn_ops.popnn_lstm_layer.__name__, op_util.get_activation_name("tanh"))
    """
    assert python("-c", textwrap.dedent(script)).stdout.strip() == "popnn_lstm_layer tanh"
