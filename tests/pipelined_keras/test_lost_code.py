"""What a model does outside its layers is lost in a pipeline, as in Graphcore's Keras, and that is reported."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from ipu_optim import IpuWarning
from ipu_optim._compat.keras import keras
from ipu_optim.cpu.keras import PipelineStage
from tests.keras_optimizer.networks import keras_3
from tests.pipelined_keras import models
from tests.pipelined_keras.models import QUIET, START, X, assert_weights, assign, dense, fit, scope, trained


@pytest.fixture(autouse=True)
def in_scope():
    with scope(2):
        yield


def ready(model):
    model.set_pipelining_options(gradient_accumulation_steps_per_replica=4)
    model.compile(keras.optimizers.SGD(models.RATE), "mse", steps_per_execution=4)
    return model


class Between(models.Subclassed):
    """`between` acts on the first layer's output."""

    def call(self, x, training=None):
        with PipelineStage(0):
            x = self.between(self.first(x), training)
        with PipelineStage(1):
            return self.third(self.second(x))


def test_a_nested_models_own_call():
    class Residual(keras.Sequential):
        def call(self, x, training=None, mask=None):
            return x + super().call(x, training=training)

    x = keras.Input([3])
    model = ready(assign(keras.Model(x, dense(2)(Residual([dense(1)], name="block")(dense(0)(x)))), 0, 0, 1))
    with pytest.warns(IpuWarning, match=r"layers of block one by one, and never Residual\.call"):
        assert_allclose(model.predict(X, **QUIET), models.forward(START, X)[2], atol=1e-6)
    assert_weights(model, START, atol=0)


@keras_3
def test_a_nested_models_activity_regularizer():
    inner = keras.Sequential([keras.Input([4]), dense(1), dense(2)], name="block")
    inner.activity_regularizer = keras.regularizers.L2(0.5)
    x = keras.Input([3])
    model = ready(assign(keras.Model(x, inner(dense(0)(x))), 0, 1, 1))
    with pytest.warns(IpuWarning, match="activity_regularizer or an add_loss of block"):
        fit(model)
    assert_weights(model, trained(4, multiple=4))


def test_a_weight_outside_any_layer():
    class Scaled(Between):
        def __init__(self):
            super().__init__(name="scaled")
            self.scale = self.add_weight(name="log_scale", shape=[], initializer="zeros")

        def between(self, x, training):
            return x * tf.exp(self.scale)

    model = Scaled()
    model.build((2, 3))
    with pytest.warns(IpuWarning, match="never read log_scale.* of scaled"), pytest.raises(ValueError, match="log_sc"):
        fit(ready(model))


def test_a_layers_weight_that_call_also_uses():
    class Tied(Between):
        def between(self, x, training):
            return x * tf.reduce_mean(self.first.kernel)

    with pytest.warns(IpuWarning, match="other outputs.*depends on a weight"):
        ready(Tied()).predict(X, **QUIET)


def test_a_branch_on_training():
    class Halved(Between):
        def between(self, x, training):
            return x / 2 if training else x

    model = ready(Halved())
    with pytest.warns(IpuWarning, match=r"Halved\.call with training=None"):
        fit(model)
    assert_weights(model, trained(4, multiple=4))


class Dropping(Between):
    def __init__(self):
        super().__init__()
        self.dropout = keras.layers.Dropout(0.5, name="drop")

    def between(self, x, training):
        return self.dropout(x, training=training) / 3 + np.float32([1, 2, 3, 4])


def test_a_default_of_false_for_training():
    class Fixed(Dropping):
        def call(self, x, training=False):
            return super().call(x, training)

    with pytest.warns(IpuWarning, match="drop will never be in training mode"):
        fit(ready(Fixed()))


def test_random_layers_and_arithmetic_are_no_difference(recwarn):
    fit(ready(Dropping()))
    assert not [each for each in recwarn if each.category is IpuWarning]
