"""A model that uses none of Graphcore's methods keeps running in the scope of an `IPUStrategy`."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import ipu_optim
from ipu_optim import IpuWarning
from ipu_optim._compat.keras import keras
from tests.keras_optimizer.networks import keras_2, keras_3
from tests.pipelined_keras import models
from tests.pipelined_keras.models import QUIET, RATE, START, X, Y, assert_weights, fit, scope, trained

SGD = getattr(keras.optimizers, "legacy", keras.optimizers).SGD if not hasattr(keras, "ops") else keras.optimizers.SGD


def compiled(model, optimizer=None, **options):
    model.compile(optimizer or SGD(RATE), "mse", **options)
    return model


@pytest.mark.parametrize("replicas", [1, 2])
def test_it_trains_on_real_replicas(replicas):
    with scope(replicas):
        model = compiled(models.plain())
    fit(model)
    assert_weights(model, trained(replicas, multiple=replicas))


def test_a_subclass_need_not_work_symbolically():
    class Raw(models.Subclassed):
        def call(self, x):
            assert isinstance(x, tf.Tensor)
            return super().call(tf.raw_ops.Identity(input=x))

    with scope(1):
        model = compiled(Raw())
        model.build((None, 3))
        fit(model)
    assert_weights(model, trained(1))


@keras_3
def test_a_build_of_ones_own_may_call_its_parents_first():
    class Late(keras.Model):
        def build(self, input_shape):
            super().build(input_shape)
            self.inner = models.Subclassed()

        def call(self, x):
            return self.inner(x)

    with scope(1):
        model = compiled(Late())
        fit(model)
    assert_weights(model, trained(1))


def test_an_own_train_step():
    class Own(models.Subclassed):
        def train_step(self, data):
            super().train_step(data)
            return super().train_step(data)

    with scope(1):
        model = compiled(Own())
        with pytest.warns(IpuWarning, match="overrides train_step"):
            model.fit(X, Y, batch_size=len(X), verbose=0, validation_data=(X, Y))
        assert_weights(model, trained(16, epochs=2))


def test_an_own_test_step_and_predict_step_run_in_the_loop():
    class Own(models.Subclassed):
        def test_step(self, data):
            return {"top": tf.cast(tf.reduce_max(data[1]), tf.float64)}

        def predict_step(self, data):
            return 2 * self(data)

    with scope(1):
        model = compiled(Own())
        with pytest.warns(IpuWarning, match="refuse this model's metrics.*float64"):
            assert model.evaluate(X, Y, return_dict=True, **QUIET) == {"top": Y[-2:].max()}
        assert_allclose(model.predict(X, **QUIET), 2 * models.forward(START, X)[2], atol=1e-6)


@pytest.mark.representatives(1)
@pytest.mark.parametrize(
    ("function", "expected", "message"),
    [
        (lambda x: tf.argmax(x, 1), X.argmax(1), "is int64"),
        (lambda x: tf.boolean_mask(x, x[:, 0] > 0), X[X[:, 0] > 0], "static shape"),
    ],
)
def test_outputs_that_no_outfeed_takes(function, expected, message):
    class Model(keras.Model):
        def call(self, x):
            return function(x)

    with scope(1), pytest.warns(IpuWarning, match=message):
        assert np.array_equal(Model().predict(X, **QUIET), expected)


def test_int64_labels_and_a_partial_batch_in_validation():
    with scope(1):
        model = compiled(models.plain())
        with pytest.warns(IpuWarning, match="refuse this evaluate.*last batch"):
            history = fit(model, validation_data=(X[:5], Y[:5]))
        assert_allclose(history["val_loss"], models.error(trained(1), slice(5)), rtol=1e-5)
        with pytest.warns(IpuWarning, match="is int64"):
            model.fit(X, np.int64(Y), **QUIET)


@keras_2
def test_a_weight_that_the_loss_ignores():
    with scope(1):
        model = compiled(models.plain())
        unused = model.add_weight(name="unused", shape=[], initializer="ones")
        with pytest.warns(IpuWarning, match="does not depend on unused"):
            fit(model)
    assert unused.numpy() == 1
    assert_allclose(model.layers[0].get_weights()[0], trained(1)[0], atol=1e-6)


@keras_2
def test_an_optimizer_that_overrides_minimize():
    class Twice(SGD):
        def minimize(self, loss, var_list, tape):
            self.apply_gradients([(2 * g, w) for g, w in zip(tape.gradient(loss, var_list), var_list)])

    with scope(1):
        with pytest.raises(ValueError, match="overrides minimize"):
            fit(models.ready(models.plain, Twice(RATE)))
        model = compiled(models.plain(), Twice(RATE))
        with pytest.warns(IpuWarning, match="overrides minimize"):
            fit(model)
    assert_weights(model, trained(1, multiple=2))


def test_a_factory_that_accumulates_by_itself_applies_its_last_window():
    with scope(1):
        model = compiled(models.plain(), ipu_optim.sgd(RATE, gradient_accumulation_count=5).keras_optimizer())
        fit(model)
    assert_weights(model, trained(5))


def test_replicas_cannot_apply_their_last_window():
    with scope(2), pytest.raises(ipu_optim.ConfigError, match="ended with 3 of 5 batches accumulated on each replica"):
        fit(compiled(models.plain(), ipu_optim.sgd(RATE, gradient_accumulation_count=5).keras_optimizer()))


def test_its_config_is_that_of_stock_keras():
    with scope(1):
        config = models.plain().get_config()
    assert config.keys() == models.plain().get_config().keys()
