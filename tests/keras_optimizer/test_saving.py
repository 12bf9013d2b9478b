"""Saving and loading a Keras model together with the state of its optimizer."""

import json
import warnings

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from ipu_optim import ConfigError, adam, lamb, muon, schedule_free_adamw, sgd, sgdm
from ipu_optim._compat.keras import IS_KERAS_3, keras
from tests.keras_optimizer.networks import COSINE, X, Y, fit, flat, keras_3, network, policy
from tests.released import with_groups
from tests.shared import ROOT, python

FORMATS = ["model.keras", "model.h5"] if IS_KERAS_3 else ["saved_model", "model.h5"]


def stateful():
    """Has every kind of state, and after an epoch has its averages in the weights."""
    options = {"gradient_accumulation_count": 3, "moving_average": 0.5, "state_dtype": {"m": "float16"}}
    return adam(COSINE, loss_scale={"initial": 8, "growth_interval": 2}, **options).keras_optimizer()


def outcome(model):
    """Train on, and return the weights, their average and the loss scale."""
    weights, function = fit(model, epochs=2), model.optimizer.optimizer_function
    with function.averaged_weights():
        return [*weights.tolist(), *flat(model).tolist(), float(function.metrics["loss_scale"])]


@pytest.mark.processes
def test_a_saved_model_continues_in_a_new_process(tmp_path):
    with policy("mixed_float16"):
        model = network(stateful())
    fit(model)
    paths = [str(tmp_path / name) for name in FORMATS]
    for path in paths:
        model.save(path)
    script = """if True:
        import json, sys, tensorflow as tf
        import ipu_optim.keras
        models = [tf.keras.models.load_model(path) for path in sys.argv[1:]]
        from tests.keras_optimizer.test_saving import outcome
        print(json.dumps([outcome(model) for model in models]))
    """
    resumed = json.loads(python("-c", script, *paths, cwd=ROOT).stdout.splitlines()[-1])
    assert resumed == [outcome(model)] * len(paths)


@pytest.mark.representatives(1)
@pytest.mark.parametrize("way", ["save_weights", "checkpoint", "checkpoint_with_function"])
def test_state_loads_before_it_is_built(way, tmp_path):
    def checkpoint(model):
        more = {"function": model.optimizer.optimizer_function} if way == "checkpoint_with_function" else {}
        return tf.train.Checkpoint(model=model, optimizer=model.optimizer, **more)

    model, resumed = network(stateful()), network(stateful())
    fit(model)
    path = str(tmp_path / ("model.weights.h5" if IS_KERAS_3 else "weights"))
    if way == "save_weights":
        model.save_weights(path)
        resumed.load_weights(path)
    else:
        checkpoint(resumed).read(checkpoint(model).write(path))
    assert int(resumed.optimizer.iterations) == 2
    assert outcome(resumed) == outcome(model)


@pytest.mark.representatives(1)
@pytest.mark.parametrize("name", FORMATS)
def test_saving_slots_that_only_some_weights_have(name, tmp_path):
    groups = [
        {"match": "table", "optimizer": "adafactor", "min_dim_size_to_factor": 2},
        {"match": "bias", "optimizer": "schedule_free_adamw"},
    ]
    model = network(muon(0.05, groups=groups).keras_optimizer())
    fit(model)
    model.save(str(tmp_path / name))
    assert outcome(keras.models.load_model(str(tmp_path / name))) == outcome(model)


@pytest.mark.representatives(1)
@pytest.mark.parametrize("name", FORMATS)
def test_saving_with_16_bit_weights_and_a_rate_that_was_set(name, tmp_path):
    with policy("float16"):
        model = network(sgdm(0.1, master_weights=True, state_dtype="bfloat16").keras_optimizer())
    model.optimizer.learning_rate = 0.01
    fit(model)
    model.save(str(tmp_path / name))
    assert_array_equal(fit(keras.models.load_model(str(tmp_path / name))), fit(model))


@pytest.mark.skipif(keras.Model.__module__.split(".")[0] != "tf_keras", reason="concerns tf-keras")
def test_tf_keras_keeps_the_state_in_its_own_formats(tmp_path):
    model, resumed = network(stateful()), network(stateful())
    fit(model)
    model.save(str(tmp_path / "model.keras")), model.save_weights(str(tmp_path / "model.weights.h5"))
    resumed.load_weights(str(tmp_path / "model.weights.h5"))
    assert outcome(keras.models.load_model(str(tmp_path / "model.keras"))) == outcome(resumed) == outcome(model)


def test_a_weight_without_a_gradient_keeps_the_saved_layout():
    used, unused = tf.Variable(1.0), tf.Variable(2.0)
    function = adam(0.1, moving_average=0.5)
    optimizer = function.keras_optimizer()
    optimizer.apply_gradients([(None, unused), (tf.constant(1.0), used)])
    names = [v.name.split(":")[0] for v in (optimizer.variables if IS_KERAS_3 else optimizer.weights)]
    assert [name for name in names if "per_weight" not in name][-6:] == [
        f"weight_{i}.{slot}" for i in (0, 1) for slot in ("average", "m", "v")
    ]
    with function.averaged_weights():
        assert_allclose([used, unused], [0.95, 2], rtol=1e-5)


@keras_3
@pytest.mark.parametrize(
    ("saving", "message"),
    [(lambda: adam(0.1).keras_optimizer(), "was adam, and is now lamb"), (keras.optimizers.Adam, "another optimizer")],
)
def test_another_optimizers_state_is_refused(saving, message, tmp_path):
    model, other = network(saving()), network(lamb(0.1).keras_optimizer())
    fit(model)
    model.save_weights(tmp_path / "model.weights.h5")
    with pytest.raises(ValueError, match=f"(?s){message}.*before compile"):
        other.load_weights(tmp_path / "model.weights.h5")


def test_a_saved_model_loads_in_plain_tensorflow(tmp_path):
    model = network(stateful())
    fit(model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tf.saved_model.save(model, str(tmp_path))
    served = tf.saved_model.load(str(tmp_path))
    ((name, _),) = served.signatures["serving_default"].structured_input_signature[1].items()
    (answer,) = served.signatures["serving_default"](**{name: tf.cast(X, tf.int32)}).values()
    assert_allclose(answer, model(X), atol=1e-6)


def test_a_keras_schedule_is_saved_and_a_function_is_refused():
    schedule = keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)
    config = json.loads(json.dumps(keras.optimizers.serialize(sgd(schedule).keras_optimizer())))
    assert keras.optimizers.deserialize(config).optimizer_function.learning_rate_at(2) == 0.125
    with pytest.raises(ConfigError, match="save_weights"):
        sgd(lambda step: 0.1).keras_optimizer().get_config()


def unfrozen_late():
    """Return a model whose table has joined Adam after an epoch."""
    model = network(adam(0.1).keras_optimizer())
    for model.layers[0].trainable in False, True:
        model.compile(optimizer=model.optimizer, loss="mse")
        fit(model)
    return model


def test_a_layer_that_is_unfrozen_starts_fresh():
    model = network(adam(0.1).keras_optimizer())
    for model.layers[0].trainable in False, True:
        model.compile(optimizer=model.optimizer, loss="mse")
        before = model.get_weights()[0]
        model.train_on_batch(X, Y) if model.layers[0].trainable else fit(model, epochs=3)
    assert_allclose(abs(model.get_weights()[0] - before), 0.1, rtol=1e-3)


@pytest.mark.representatives(1)
@pytest.mark.parametrize("name", [*FORMATS, "checkpoint"])
def test_a_layer_that_was_unfrozen_keeps_its_age(name, tmp_path):
    model, path = unfrozen_late(), str(tmp_path / name)
    if name == "checkpoint":
        loaded = network(adam(0.1).keras_optimizer())
        first, second = (tf.train.Checkpoint(model=each, optimizer=each.optimizer) for each in (model, loaded))
        second.read(first.write(path))
    else:
        model.save(path)
        loaded = keras.models.load_model(path)
    assert_array_equal(fit(loaded), fit(model))


def test_arrays_pass_between_optimizers_of_different_histories():
    def take_over(model, source):
        model.set_weights(source.get_weights())
        state = source.optimizer.variables if IS_KERAS_3 else source.optimizer.weights
        model.optimizer.set_weights([variable.numpy() for variable in state])
        assert_array_equal(fit(model), fit(source))

    built, plain = network(adam(0.1).keras_optimizer()), network(adam(0.1).keras_optimizer())
    (built.optimizer.build if IS_KERAS_3 else built.optimizer._create_all_weights)(built.trainable_variables)
    take_over(built, unfrozen_late())
    fit(plain)
    take_over(built, plain)


@pytest.mark.representatives(1)
@pytest.mark.parametrize("name", FORMATS)
def test_the_second_model_of_one_function_is_saved_whole(name, tmp_path):
    function = adam(0.1)
    first, second = network(function.keras_optimizer()), network(function.keras_optimizer())
    fit(first), fit(second)
    second.save(str(tmp_path / name))
    assert_array_equal(fit(keras.models.load_model(str(tmp_path / name))), fit(second))


@pytest.mark.representatives(1)
@pytest.mark.parametrize("name", FORMATS)
def test_layers_that_have_trained_in_turn_each_keep_their_momentum(name, tmp_path):
    model = network(sgdm(0.1).keras_optimizer())
    for trained in ["head"], ["table"]:
        for layer in model.layers:
            layer.trainable = layer.name in trained
        model.compile(optimizer=model.optimizer, loss="mse")
        fit(model)
    model.save(str(tmp_path / name))
    models = [model, keras.models.load_model(str(tmp_path / name))]
    for each in models:
        each.get_layer("head").trainable = True
        each.compile(optimizer=each.optimizer, loss="mse")
    assert_array_equal(*map(fit, models))


@pytest.mark.representatives(1)
@pytest.mark.parametrize("name", FORMATS)
def test_a_schedule_free_model_that_is_saved_inside_averaged_weights_continues(name, tmp_path):
    model = network(schedule_free_adamw(0.1).keras_optimizer())
    for _ in range(3):
        model.train_on_batch(X, Y)
    with model.optimizer.optimizer_function.averaged_weights():
        model.save(str(tmp_path / name))
        average = flat(model)
    loaded = keras.models.load_model(str(tmp_path / name))
    assert_array_equal(flat(loaded), average)
    assert_allclose(fit(loaded), fit(model), atol=1e-6)


def test_clipping_may_be_added_on_resuming(tmp_path):
    path = str(tmp_path / ("model.weights.h5" if IS_KERAS_3 else "weights"))
    model, resumed = (network(adam(0.1, **options).keras_optimizer()) for options in ({}, {"clip_norm": 100}))
    fit(model)
    model.save_weights(path)
    resumed.load_weights(path)
    np.testing.assert_allclose(fit(resumed), fit(model), atol=1e-6)


def test_a_checkpoint_without_a_copy_matches_all_of_the_state():
    program = with_groups.OWN["keras_float16_without_master.checkpoint"].model
    model = program.build()
    folder = ROOT / "tests/released/format-1-with-groups" / ("current" if IS_KERAS_3 else "sdk-like")
    status = tf.train.Checkpoint(optimizer=model.optimizer).read(
        str(folder / "keras_float16_without_master.checkpoint/state")
    )
    program.fit(model)
    status.expect_partial().assert_existing_objects_matched()
    assert int(model.optimizer.iterations) == 4


@pytest.mark.parametrize("way", ["save_weights", "checkpoint"])
@pytest.mark.parametrize(("given", "right"), [(0.1, 0.01), (0.5, 0.5)])
def test_a_callbacks_rate_is_kept_unless_the_factory_is_given_another(given, right, way, tmp_path):
    first, second = (network(sgd(rate).keras_optimizer()) for rate in (0.1, given))
    first.optimizer.learning_rate = 0.01
    path = str(tmp_path / ("model.weights.h5" if IS_KERAS_3 else "weights"))
    if way == "save_weights":
        first.save_weights(path), second.load_weights(path)
    else:
        saving, loading = (tf.train.Checkpoint(optimizer=model.optimizer) for model in (first, second))
        loading.read(saving.write(path))
    assert second.optimizer.learning_rate.numpy() == np.float32(right)
