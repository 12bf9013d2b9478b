"""`keras_optimizer()`, driven as Graphcore's Keras drives it."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from ipu_optim import ConfigError, sgd, sgdm
from ipu_optim._compat.keras import keras
from ipu_optim.step import variables
from tests import harness
from tests.harness import train
from tests.keras_optimizer.networks import keras_2
from tests.sdk import stand_in
from tests.shared import python


class GraphcoreShim(tf.compat.v1.train.Optimizer):
    """Makes the two calls that Graphcore's Keras makes on a model's optimizer."""

    def __init__(self, optimizer):
        super().__init__(False, "shim")
        self.optimizer = optimizer

    def compute_gradients(self, loss, *_, **__):
        weights = variables.trainable()
        return list(zip(self.optimizer.get_gradients(loss, weights), weights))

    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        return self.optimizer.apply_gradients(grads_and_vars)


def through_graphcore_keras(function, gradients, **options):
    optimizer = function.keras_optimizer()
    return train(
        lambda loss: harness.ipu.pipelining_ops.OptimizerFunctionOutput(GraphcoreShim(optimizer), loss),
        gradients,
        "function",
        **options,
    )


@keras_2
def test_graphcore_keras_averages_micro_batches_and_replicas():
    function = sgdm(1, loss_scale={"initial": 1024}, gradient_accumulation_count=2, clip_norm=10)
    gradients = [[4, -2, 1, 1, 0, np.inf, 0, 0, 1, 1, 1, 1], [2] * 12]
    result = through_graphcore_keras(function, gradients, count=2, replicas=2, repeat_count=3)
    assert_allclose(result.weights, [-2.9, -5.8], rtol=1e-6)
    assert (function.metrics["loss_scale"].numpy(), function.metrics["skipped_steps"].numpy()) == (512, 1)


@keras_2
def test_graphcore_keras_with_another_count_is_refused():
    with pytest.raises(ConfigError, match="accumulates 4 micro-batches"):
        through_graphcore_keras(sgd(1, gradient_accumulation_count=2), [[1] * 4], count=4)


@keras_2
def test_graphcore_keras_accepts_the_class():
    optimizer = sgd(1).keras_optimizer()
    own, parent = type(optimizer).__mro__[:2]
    assert own.minimize == parent.minimize
    assert not isinstance(optimizer._optimizer, keras.optimizers.Optimizer)
    with pytest.raises(TypeError, match="use_v2_gradient_accumulation_optimizer"):
        optimizer._prepare([])


@keras_2
def test_weights_outside_var_list_get_no_accumulator():
    with stand_in.in_use():
        assert through_graphcore_keras(sgd(1, var_list="w1"), [[1], [2]]).weights == [0, -2]


@keras_2
@pytest.mark.parametrize("backend", [contextlib.nullcontext, stand_in.in_use])
def test_a_factory_with_no_count_divides_by_the_models(backend):
    with backend():
        assert through_graphcore_keras(sgd(1), [[1] * 4], count=4).w == -1
        assert through_graphcore_keras(sgd(1, reduction="sum"), [[1] * 4], count=4).w == -4


@keras_2
def test_the_running_mean_of_graphcores_applications():
    function = sgd(1, gradient_accumulation_count=4, gradient_dtype="float16", loss_scale=8192)
    options = {"count": 4, "dtype": tf.float16, "reduction_method": "running_mean"}
    assert_allclose(through_graphcore_keras(function, [[1, 2, 3, 6]], **options).w, -3, rtol=2e-3)


@pytest.mark.processes
def test_a_fit_that_hides_its_signature_still_hands_out_the_average():
    script = """if True:
        import numpy as np, tensorflow as tf, ipu_optim
        stock = tf.keras.Model.fit
        tf.keras.Model.fit = lambda obj, *args, **kwargs: stock(obj, *args, **kwargs)
        model = tf.keras.Sequential([tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
        model.compile(ipu_optim.sgd(1.0, moving_average=0.75, loss_scale=2).keras_optimizer(), lambda _, y: y)
        print(model.fit(np.ones((1, 1)), np.ones(1), 1, 1, 0, []).history["loss_scale"], model.get_weights()[0][0, 0])
    """
    assert python("-c", script).stdout.splitlines()[-1] == "[2.0] -0.25"
