"""The window of loss scales, against NumPy and against the device's arithmetic."""

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import ConfigError, ipu, plan
from ipu_optim.cpu._engine import tally
from ipu_optim.step import variables
from tests.cpu.conftest import ipu_arithmetic  # noqa: F401
from tests.pipelined_keras import models
from tests.planning.programs import piped, three_layers

RANDOM = np.random.RandomState(0)
X = np.float16(RANDOM.randn(8, 64) * np.logspace(-4.5, 0, 64))
FIRST, SECOND = np.float16(RANDOM.randn(64, 64) / 8), np.float16(RANDOM.randn(64, 1) * np.logspace(-3, 1, 64)[:, None])


def program(optimizer_function, **options):
    def stages():
        first, second = tf.Variable(FIRST, name="first"), tf.Variable(SECOND, name="second")
        return [lambda x: x @ first, lambda x: tf.reduce_mean(tf.cast(x @ second, tf.float32))]

    return piped(
        stages, X, optimizer_function, count=4, ipus=2, **{"gradient_accumulation_dtype": tf.float32, **options}
    )


def by_hand(scale, seen=None):
    class Recording(tf.compat.v1.train.GradientDescentOptimizer):
        def compute_gradients(self, loss):
            return super().compute_gradients(loss, variables.trainable())

        def apply_gradients(self, grads_and_vars, global_step=None, name=None):
            flat = tf.concat([tf.reshape(gradient, [-1]) for gradient, _ in grads_and_vars], 0)
            return tf.numpy_function(lambda values: seen.append(values) or True, [flat], tf.bool)

    return lambda loss: ipu.pipelining_ops.OptimizerFunctionOutput(Recording(0), loss * scale)


def test_against_numpy(mode):
    x, first, second = map(np.float64, (X, FIRST, SECOND))
    last = np.full((8, 1), 1 / 8)
    weights = np.abs(np.concatenate([(x.T @ last @ second.T).ravel(), ((x @ first).T @ last).ravel()]))
    window = plan(program(by_hand(512.0), mode=mode), loss_scale=True).loss_scale
    assert weights.max() > np.abs(last @ second.T).max()
    assert window.ceiling == 2 ** np.floor(np.log2(65504 / weights.max()))
    assert "first" in window.ceiling_tensor and "first" in window.floor_tensor
    lost = [np.mean(weights * each.scale < 2**-25) for each in window.underflow]
    assert [each.of_weights for each in window.underflow] == pytest.approx(lost)
    assert np.mean(weights * window.floor < 2**-25) <= 0.001 < np.mean(weights * window.floor / 2 < 2**-25)
    assert window.accumulated_ceiling is None


@pytest.mark.usefixtures("no_compile_check")
def test_against_the_devices_arithmetic(ipu_arithmetic):  # noqa: F811
    def run(scale):
        seen = []
        with tally.collecting() as counts:
            program(by_hand(scale, seen))()
        return sum(row[0] for row in counts.values()), np.mean(seen[0] == 0)

    window = plan(program(by_hand(1.0)), loss_scale=True).loss_scale
    assert run(window.ceiling)[0] == 0 < run(2 * window.ceiling)[0]
    assert run(1.0)[1] == pytest.approx(window.underflow[0].of_weights, rel=0.05)
    assert window.underflow[0].of_weights > 0.005


def test_an_activations_gradient_can_set_the_ceiling():
    def stages():
        weight = tf.Variable(np.float16(1))
        return [lambda x: weight * x, lambda x: tf.reduce_sum(tf.cast(tf.multiply(x, 100, name="big"), tf.float32))]

    made = plan(piped(stages, np.float16([0.01]), ipu_optim.sgd(1), 4, reduction_method="mean"), loss_scale=True)
    assert (made.loss_scale.ceiling, made.loss_scale.ceiling_tensor) == (512, "the gradient through big, in stage 1")


def test_float16_sums_have_a_lower_ceiling():
    window = plan(program(by_hand(1.0), gradient_accumulation_dtype=None), loss_scale=True).loss_scale
    assert window.accumulated_ceiling == window.ceiling / 4


def test_a_keras_model_keeps_its_weights():
    made = []

    def fit():
        with models.scope(2):
            made.append(models.ready(models.sequential))
            models.fit(made[0])

    window = plan(fit, loss_scale=True, micro_batches=1).loss_scale
    largest = max(np.abs(each).max() for each in models.gradients(models.START, models.X[:2], models.Y[:2]))
    assert 65504 / 8 < window.ceiling * largest <= 65504
    models.assert_weights(made[0], models.START, atol=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: three_layers(optimizer=None), "trains a model"),
        (lambda: piped(lambda: [tf.Variable(1.0).__mul__, tf.sqrt], np.float32(-1), ipu_optim.sgd(1)), "not finite"),
        (lambda: piped(lambda: [tf.Variable(1.0).__mul__, tf.abs], np.float32(0), ipu_optim.sgd(1)), "are zero"),
    ],
)
def test_where_there_is_no_window(make, message):
    with pytest.raises(ConfigError, match=message):
        plan(make(), loss_scale=True)
