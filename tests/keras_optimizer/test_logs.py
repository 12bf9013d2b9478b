"""Seeing the optimizer from Keras: its metrics in the logs, and its state by name."""

import csv

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import ipu
from ipu_optim._compat.keras import keras
from tests.keras_optimizer.networks import COSINE, fit, keras_2, network
from tests.pipelined_keras import models


@pytest.mark.parametrize("pipelined", [False, True])
def test_the_scale_the_skipped_steps_and_the_norm_are_logged(pipelined, tmp_path):
    scale, x = {"initial": 64, "growth_interval": 1000}, models.X.copy()
    x[0] = np.nan  # So the first of each epoch's four updates is skipped.
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = 2
    ipu_optim.expose_overflow(config)
    config.configure_ipu_system()
    with (ipu.ipu_strategy.IPUStrategy() if pipelined else tf.distribute.get_strategy()).scope():
        model = models.sequential() if pipelined else models.plain()
        if pipelined:
            model.set_pipelining_options(4)
        function = ipu_optim.sgd(0.0, loss_scale=scale, gradient_accumulation_count=4)
        model.compile(function.keras_optimizer(), "mse", steps_per_execution=4)
        callbacks = [keras.callbacks.CSVLogger(str(tmp_path / "log.csv"))]
        history = model.fit(x, models.Y, epochs=2, shuffle=False, callbacks=callbacks, **models.QUIET).history
    last = models.gradients(models.START, x[-8:], models.Y[-8:])
    assert (history["loss_scale"], history["skipped_steps"]) == ([32, 16], [1, 2])
    assert history["gradient_norm"] == pytest.approx([np.sqrt(sum(np.sum(g**2) for g in last))] * 2, rel=1e-5)
    assert [row["skipped_steps"] for row in csv.DictReader((tmp_path / "log.csv").open())] == ["1", "2"]


@pytest.mark.parametrize("method", ["fit", "train_on_batch"])
def test_a_model_that_has_no_weights_yet(method):
    model = keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(ipu_optim.sgd(0.5, loss_scale=2).keras_optimizer(), lambda _, y: y)
    getattr(model, method)(np.ones((1, 1)), np.ones(1))
    assert model.get_weights() == [-0.5]


def test_only_what_can_change_is_logged_and_the_state_has_names():
    function = ipu_optim.adam(0.1, clip_norm=1.0)
    model = network(function.keras_optimizer())
    fit(model)
    assert set(model.history.history) == {"loss", "gradient_norm"}
    slots = {name.split("/", name.count("/") - 1)[-1]: each for name, each in function.slots().items()}
    assert {name: list(each) for name, each in slots.items()} == {
        name: ["m", "v"] for name in ("table/embeddings", "head/kernel", "head/bias")
    }
    assert slots["head/bias"]["v"] is function.get_slot(model.layers[-1].bias, "v")
    assert function.get_slot_names() == ["m", "v"]


@keras_2
def test_the_rate_as_graphcores_loggers_read_it():
    function = ipu_optim.adam(COSINE)
    model = network(function.keras_optimizer())
    fit(model)
    assert float(model.optimizer._decayed_lr(tf.float32)) == pytest.approx(0.025 * (1 + np.cos(0.4 * np.pi)))
