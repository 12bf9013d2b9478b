"""Groups, and options that change, across Keras's ways of saving."""

import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from ipu_optim import ConfigError, adam, sgd
from ipu_optim._compat.keras import IS_KERAS_3, keras
from tests.keras_optimizer.networks import COSINE, fit, flat, network
from tests.keras_optimizer.test_saving import FORMATS


@pytest.mark.representatives(1)
@pytest.mark.parametrize("name", FORMATS)
def test_a_model_that_was_saved_while_a_group_was_frozen_continues(name, tmp_path):
    falling = keras.optimizers.schedules.ExponentialDecay(0.05, 2, 0.5)
    groups = [
        {"name": "table", "match": "table/", "start_step": 6, "learning_rate": falling},
        {"match": "bias", "optimizer": "sgdm", "momentum": COSINE},
    ]
    scale = {"schedule": "stepwise", "boundaries": [5], "values": [2, 64]}
    model = network(adam(0.01, groups=groups, weight_decay=falling, loss_scale=scale).keras_optimizer())
    table = model.get_weights()[0]
    fit(model)
    assert_array_equal(model.get_weights()[0], table)
    model.save(str(tmp_path / name))
    assert_array_equal(fit(keras.models.load_model(str(tmp_path / name))), fit(model))
    assert (model.get_weights()[0] != table).all()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("way", ["save_weights", "checkpoint"])
def test_state_loads_into_other_groups(way, order, tmp_path):
    both = [[], [{"name": "head", "match": "head/"}]][::order]
    model, resumed = (network(adam(0.05, groups=groups).keras_optimizer()) for groups in both)
    fit(model)
    path = str(tmp_path / ("model.weights.h5" if IS_KERAS_3 else "weights"))
    if way == "save_weights":
        model.save_weights(path)
        resumed.load_weights(path)
    else:
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(path)
        tf.train.Checkpoint(model=resumed, optimizer=resumed.optimizer).read(path).expect_partial()
    assert_allclose(fit(resumed), fit(model), atol=1e-6)


def test_a_callback_sets_the_rate_of_groups_that_have_none_of_their_own():
    groups = [{"match": "table/", "learning_rate_scale": 2}, {"match": "bias", "learning_rate": 0.1}]
    model = network(sgd(0.1, groups=groups).keras_optimizer())
    before = flat(model)
    moved = fit(model, callbacks=[keras.callbacks.LearningRateScheduler(lambda epoch: 0.0)]) != before
    assert moved.tolist() == [False] * (len(before) - 2) + [True] * 2


def test_a_match_by_variable_cannot_be_saved():
    with pytest.raises(ConfigError, match=r"groups: .* a saved model cannot hold it"):
        sgd(0.1, groups=[{"match": tf.Variable(0.0)}]).keras_optimizer().get_config()


def test_a_checkpoint_reaches_a_new_group_before_the_optimizer_is_built(tmp_path):
    path, model = str(tmp_path / "state"), network(adam(0.05).keras_optimizer())
    fit(model)
    tf.train.Checkpoint(optimizer=model.optimizer).write(path)
    optimizer = adam(0.05, groups=[{"match": "head/"}]).keras_optimizer()
    tf.train.Checkpoint(optimizer=optimizer).read(path).expect_partial()
    resumed = network(optimizer)
    resumed.set_weights(model.get_weights())
    assert_allclose(fit(resumed), fit(model), atol=1e-6)
