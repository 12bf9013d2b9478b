"""The weights that `fit` arrives at."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import ipu_optim
from ipu_optim import ConfigError, ipu
from ipu_optim._compat.keras import keras
from ipu_optim.cpu.keras import PipelineStage
from tests.keras_optimizer.networks import keras_2, policy
from tests.pipelined_keras import models
from tests.pipelined_keras.models import QUIET, RATE, START, X, Y, assert_weights, fit, ready, scope, trained
from tests.registered import factory  # noqa: F401

either_way = pytest.mark.parametrize(
    ("make", "ipus"), [(models.plain, 1), (models.sequential, 2)], ids=["loop", "staged"]
)


@pytest.mark.representatives(1)
@models.every_pipelined
def test_every_kind_of_model_trains_evaluates_and_predicts_as_numpy_does(make):
    with scope(4):
        model = ready(make, steps=8)
        fit(model, epochs=2)
        expected = trained(8, multiple=8, epochs=2)
        assert_weights(model, expected)
        assert_allclose(model.predict(X, **QUIET), models.forward(expected, X)[2], atol=1e-5)
        last_replica = np.arange(len(X)) // models.BATCH % 2 == 1
        assert_allclose(model.evaluate(X, Y, **QUIET), models.error(expected, last_replica), rtol=1e-5)


@pytest.mark.representatives(1)
@pytest.mark.parametrize("make", [models.plain, models.Subclassed])
def test_accumulation_without_stages(make):
    with scope(2):
        model = ready(make, steps=8)
        fit(model)
    assert_weights(model, trained(8, multiple=8))


@pytest.mark.representatives(1)
@either_way
@pytest.mark.parametrize("reduction", ["mean", "running_mean"])
def test_a_stock_optimizer_still_sums_the_replicas_of_a_mean(make, ipus, reduction):
    with scope(2 * ipus):
        model = ready(make, reduction=reduction)
        fit(model)
    assert_weights(model, trained(8, multiple=2))


@pytest.mark.representatives(1)
@either_way
@pytest.mark.parametrize(("reduction", "count"), [("sum", None), ("sum", 4), ("mean", 4), ("running_mean", None)])
def test_a_factory_steps_over_exactly_one_mean_gradient(make, ipus, reduction, count):
    function = ipu_optim.sgd(RATE, loss_scale=256, gradient_accumulation_count=count)
    with scope(2 * ipus):
        model = ready(make, function.keras_optimizer(), reduction=reduction)
        fit(model)
    assert_weights(model, trained(8))
    assert function.metrics["applied_steps"].numpy() == 2


@pytest.mark.representatives(1)
def test_every_factory_trains_a_pipeline_as_it_trains_one_large_batch(factory):  # noqa: F811
    whole = models.plain()
    whole.compile(factory(RATE).keras_optimizer(), "mse")
    whole.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    with scope(2):
        model = ready(models.sequential, factory(RATE).keras_optimizer())
        fit(model)
    assert_weights(model, whole.get_weights(), atol=2e-5)


def test_under_popdist_replicas_are_averaged():
    from ipu_optim.cpu._poplar.popdist import tensorflow as popdist

    for optimizer, multiple in ((lambda: None, 4), (lambda: ipu_optim.sgd(RATE).keras_optimizer(), 1)):
        config = ipu.config.IPUConfig()
        config.auto_select_ipus = 4
        popdist.set_ipu_config(config, ipus_per_replica=2)
        config.configure_ipu_system()
        with ipu.distributed.popdist_strategy.PopDistStrategy().scope():
            model = ready(models.sequential, optimizer())
            fit(model)
        assert_weights(model, trained(8, multiple))


@either_way
def test_advice_fits_keras(make, ipus):
    with scope(ipus), pytest.raises(ConfigError, match="give the model's gradient_accumulation_steps_per_replica"):
        fit(ready(make, ipu_optim.sgd(RATE, gradient_accumulation_count=8).keras_optimizer()))


def test_float16_weights_are_accumulated_as_the_options_say():
    with scope(2), policy("float16"):
        model = ready(models.sequential, ipu_optim.sgd(RATE, loss_scale=64).keras_optimizer())
        with pytest.raises(ipu_optim.ConfigError, match="gradient_accumulation_dtype to set_pipelining_options"):
            fit(model)
        model.set_pipelining_options(gradient_accumulation_dtype=tf.float32)
        fit(model)
    assert_weights(model, trained(4), atol=3e-3)


@pytest.mark.representatives(1)
@either_way
def test_the_loss_scale_of_mixed_precision_is_undone(make, ipus):
    with scope(ipus), policy("mixed_float16"):
        optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(RATE), initial_scale=64.0)
        model = ready(make, optimizer)
        if make is models.sequential:
            model.set_pipelining_options(device_mapping=[0, 0])  # Keras 2 unscales on every stage.
            ipu.config.reset_ipu_configuration()
            models.configure(1)
        fit(model)
    assert_weights(model, trained(4, multiple=4), atol=3e-3)


def test_sample_weights_and_a_skipping_tensor_pass_through_the_stages():
    sample_weight = np.linspace(0, 2, len(X), dtype="f")
    with scope(4):
        a, b = keras.Input([3], name="a"), keras.Input([2], name="b")
        hidden = a
        for number in range(3):
            with PipelineStage(number):
                hidden = models.dense(number)(hidden)
        with PipelineStage(2):
            model = keras.Model({"a": a, "b": b}, {"out": hidden + b})
        model.set_pipelining_options(4, pipeline_schedule=ipu.pipelining_ops.PipelineSchedule.Sequential)
        model.compile(keras.optimizers.SGD(RATE), {"out": "mse"}, steps_per_execution=4)
        offsets = np.float32(np.arange(Y.size).reshape(Y.shape) / 64)
        model.fit({"a": X, "b": offsets}, {"out": Y + offsets}, sample_weight=sample_weight, shuffle=False, **QUIET)
        expected = trained(4, multiple=4, sample_weight=sample_weight)
        assert_weights(model, expected)
        predicted = model.predict({"a": X, "b": offsets}, **QUIET)
    assert_allclose(predicted["out"], models.forward(expected, X)[2] + offsets, atol=1e-5)


def test_a_frozen_layer_and_a_penalty_in_the_last_stage():
    def penalised():
        model = models.plain()
        model.layers[0].trainable = False
        model.add(keras.layers.ActivityRegularization(l2=0.1))
        return model

    stock = penalised()
    stock.compile(keras.optimizers.SGD(RATE), "mse")
    stock.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    with scope(2):
        model = penalised()
        model.set_pipeline_stage_assignment([0, 0, 1, 1])
        model.set_pipelining_options(4, gradient_accumulation_reduction_method="mean")
        model.compile(keras.optimizers.SGD(RATE), "mse", steps_per_execution=4)
        fit(model)
    assert_weights(model, stock.get_weights())
    assert (model.get_weights()[0] == START[0]).all()
    assert not np.allclose(stock.get_weights()[2], trained(4)[2], atol=1e-4)


def test_two_models_and_a_change_of_options_do_not_disturb_each_other():
    with scope(2):
        first, second = ready(models.sequential, steps=8), ready(models.functional, count=8)
        fit(first)
        fit(second)
        first.set_pipelining_options(8, gradient_accumulation_reduction_method="mean")
        fit(first)
        second.compile(keras.optimizers.SGD(2 * RATE), "mse", steps_per_execution=16)
        fit(second)
    assert_weights(first, trained(8, weights=trained(4, multiple=4)))
    assert_weights(second, trained(8, multiple=16, weights=trained(8, multiple=8)))


def test_layers_are_in_training_mode_only_in_fit():
    class Switch(keras.layers.Layer):
        def call(self, x, training=None):
            return x * (1.0 if training else 0.0)

    class Passing(models.Subclassed):
        def __init__(self):
            super().__init__()
            self.switch = Switch()

        def call(self, x, training=None):
            return self.switch(super().call(x), training=training)

    with scope(2):
        model = Passing()
        model.build((None, 3))
        model = ready(lambda: models.assign(model, 0, 0, 1, 1))
        model.set_pipelining_options(4)
        fit(model)
        assert not model.predict(X, **QUIET).any()
    assert_weights(model, trained(4, multiple=4))


@keras_2
@either_way
def test_get_gradients_is_where_an_optimizer_scales(make, ipus):
    class Doubling(getattr(keras.optimizers, "legacy", keras.optimizers).SGD):
        def get_gradients(self, loss, params):
            return super().get_gradients(2 * loss, params)

    with scope(ipus):
        model = ready(make, Doubling(RATE, gradient_transformers=[lambda pairs: [(g / 4, w) for g, w in pairs]]))
        fit(model)
    assert_weights(model, trained(4, multiple=2))


@keras_2
def test_an_optimizer_of_version_1():
    with scope(2):
        model = ready(models.sequential, tf.compat.v1.train.GradientDescentOptimizer(RATE))
        fit(model)
    assert_weights(model, trained(4, multiple=4))


@pytest.mark.skipif(not hasattr(keras.Model, "compute_loss"), reason="Keras 2.6 has no compute_loss")
def test_a_compute_loss_of_ones_own_gets_the_inputs():
    class Own(models.Scoped):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            return super().compute_loss(x, y + x[:, :2], y_pred, sample_weight)

    with scope(2):
        model = ready(Own)
        model.set_pipelining_options(4)
        model.fit(X, Y - X[:, :2], shuffle=False, **QUIET)
    assert_weights(model, trained(4, multiple=4))


def test_the_devices_float16_applies(monkeypatch):
    monkeypatch.setenv("IPU_OPTIM_ARITHMETIC", "ipu")
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = 2
    config.configure_ipu_system()
    with ipu.ipu_strategy.IPUStrategy().scope(), policy("float16"):
        model = keras.Sequential(
            [keras.Input([1]), keras.layers.Activation(None), keras.layers.Lambda(lambda x: x * x)]
        )
        model.set_pipeline_stage_assignment([0, 1])
        model.compile(steps_per_execution=2)
        assert model.predict(np.float32([[3], [300]]), batch_size=1, verbose=0).ravel().tolist() == [9, 65504]
