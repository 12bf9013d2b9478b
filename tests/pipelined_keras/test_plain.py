"""A model that uses none of Graphcore's methods is still run, and refused, as on an IPU."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import ipu_optim
from ipu_optim import IpuWarning, ipu
from ipu_optim._compat.keras import inside, keras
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

    with scope(1), pytest.raises(RuntimeError, match="overrides train_step"):
        fit(compiled(Own()))
    with ipu.ipu_strategy.IPUStrategy(enable_keras_extensions=False).scope():
        model = compiled(Own())
        model.fit(X, Y, batch_size=len(X), verbose=0)
    assert_weights(model, trained(16, epochs=2))


def test_stock_loops_cannot_feed_replicas():
    with scope(2), pytest.raises(tf.errors.UnimplementedError, match="one batch for all replicas"):
        compiled(models.plain()).train_on_batch(X, Y)


def test_an_own_test_step_and_predict_step_run_in_the_loop():
    class Own(models.Subclassed):
        def test_step(self, data):
            return {"top": tf.reduce_max(data[1])}

        def predict_step(self, data):
            return 2 * self(data)

    with scope(1):
        model = compiled(Own())
        assert model.evaluate(X, Y, return_dict=True, **QUIET) == {"top": Y[-2:].max()}
        assert_allclose(model.predict(X, **QUIET), 2 * models.forward(START, X)[2], atol=1e-6)


@pytest.mark.representatives(1)
@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: tf.argmax(x, 1), tf.errors.FailedPreconditionError, "is int64"),
        (lambda x: tf.boolean_mask(x, x[:, 0] > 0), ValueError, "static shape"),
    ],
)
def test_outputs_that_no_outfeed_takes(function, error, message):
    class Model(keras.Model):
        def call(self, x):
            return function(x)

    with scope(1), pytest.raises(error, match=message):
        Model().predict(X, **QUIET)


def test_int64_labels_and_a_partial_batch_in_validation():
    with scope(1):
        model = compiled(models.plain())
        with pytest.raises(ValueError, match="last batch"):
            fit(model, validation_data=(X[:5], Y[:5]))
        with pytest.raises(tf.errors.FailedPreconditionError, match="is int64"):
            model.fit(X, np.int64(Y), **QUIET)


@keras_2
def test_float64_data_are_narrowed_only_where_layers_cast(monkeypatch):
    data = tf.data.Dataset.from_tensors(np.float64(X))
    with scope(1):
        model = models.plain()
        assert_allclose(model.predict(data, verbose=0), models.forward(START, X)[2], atol=1e-6)
        monkeypatch.setattr(inside("engine.base_layer_utils"), "V2_DTYPE_BEHAVIOR", False)
        with pytest.raises(tf.errors.FailedPreconditionError, match="is float64"):
            model.predict(data, verbose=0)


@keras_2
def test_a_weight_that_the_loss_ignores():
    with scope(1):
        model = models.plain()
        model.add_weight(name="unused", shape=[], initializer="ones")
        with pytest.raises(ValueError, match="unused"):
            fit(compiled(model))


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
    assert_weights(model, trained(1))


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
