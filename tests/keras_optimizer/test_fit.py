"""Training with `keras_optimizer()`, in whichever Keras is installed."""

import json

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import ipu_optim
from ipu_optim import ConfigError, ConfigWarning, IpuWarning, adam, sgd
from ipu_optim._compat.keras import IS_KERAS_3, keras
from tests.keras_optimizer.networks import COSINE, X, Y, fit, keras_2, keras_3, network, policy
from tests.shared import ROOT, python

RECENT = hasattr(keras.optimizers, "AdamW")  # The optimizers were rewritten after Keras 2.6.


@pytest.fixture(scope="module")
def stock():
    """The weights after an epoch of Keras's own SGD."""
    return fit(network(keras.optimizers.SGD(0.1)))


@pytest.mark.representatives(1)
@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, {"steps_per_execution": 2}])
def test_fit_matches_stock_keras(options, stock):
    model = network(sgd(0.1, loss_scale="dynamic").keras_optimizer(), **options)
    assert_allclose(fit(model), stock, atol=1e-6)
    assert int(model.optimizer.iterations) == 4


@pytest.mark.parametrize(
    ("name", "theirs", "ours", "options"),
    [
        ("SGD", {"momentum": 0.9}, "sgdm", {"rate_in_momentum": True}),
        ("Adam", {}, "adam", {"epsilon": 1e-7}),
        ("RMSprop", {}, "rmsprop", {"epsilon": 1e-7, "initial_mean_square": 0, "epsilon_inside_root": RECENT}),
        ("Nadam", {}, "nadam", {"epsilon": 1e-7, "momentum_decay": 1 if RECENT else 0.004}),
        pytest.param("AdamW", {}, "adamw", {"epsilon": 1e-7, "weight_decay": 0.004}, marks=keras_3),
    ],
)
def test_the_variants_that_the_manual_gives_for_keras(name, theirs, ours, options):
    def trained(optimizer):
        weight = tf.Variable([1.0, -2.0, 0.5])
        for step, gradient in enumerate(np.float32(np.random.RandomState(0).randn(4, 3) * [1, 1e-3, 1e-6])):
            optimizer.learning_rate = 0.1 / (1 + step)
            optimizer.apply_gradients([(tf.constant(gradient), weight)])
        return weight.numpy()

    expected = trained(getattr(keras.optimizers, name)(**theirs))
    assert_allclose(trained(ipu_optim.get(ours)(0.1, **options).keras_optimizer()), expected, atol=5e-6)


def test_micro_batches_add_up_to_a_batch(stock):
    function = sgd(0.1, loss_scale=64, gradient_accumulation_count=2)
    model = network(function.keras_optimizer())
    assert_allclose(fit(model, batch_size=2), stock, atol=1e-6)
    assert int(model.optimizer.iterations) == int(function.metrics["applied_steps"]) == 4


def test_the_reported_loss_is_the_true_one():
    model = network(sgd(0.1, loss_scale=512).keras_optimizer())
    assert_allclose(model.evaluate(X, Y, verbose=0), model.train_on_batch(X, Y), rtol=1e-6)


@keras_2
def test_graph_mode(stock):
    with tf.Graph().as_default():
        model = network(sgd(0.1, loss_scale="dynamic").keras_optimizer())
        assert_allclose(fit(model), stock, atol=1e-6)


def test_jit_compile():
    def optimizer():
        options = {"loss_scale": "dynamic", "clip_norm": 0.5, "gradient_accumulation_count": 2, "moving_average": 0.5}
        return adam(COSINE, **options).keras_optimizer()

    model = network(optimizer(), **({"jit_compile": True} if IS_KERAS_3 else {}))
    if not IS_KERAS_3:
        model.train_step = tf.function(model.train_step, jit_compile=True)
    with pytest.warns(IpuWarning, match="jit_compile"):
        compiled = fit(model)
    assert_allclose(compiled, fit(network(optimizer())), atol=1e-5)


def test_mixed_float16_scales_once(stock):
    with policy("mixed_float16"):
        optimizer = sgd(0.1, loss_scale={"initial": 1024}).keras_optimizer()
        model = network(optimizer)
    assert model.optimizer is optimizer
    assert_allclose(fit(model), stock, atol=2e-3)


def test_mixed_float16_backs_off_until_gradients_fit():
    with policy("mixed_float16"):
        function = sgd(0.1, loss_scale={"initial": 2**22}, clip_norm=1)
        model = network(function.keras_optimizer())
    assert np.isfinite(fit(model, epochs=3)).all()
    skipped = int(function.metrics["skipped_steps"])
    assert 0 < skipped < 12
    assert (int(model.optimizer.iterations), float(function.metrics["loss_scale"])) == (12 - skipped, 2**22 >> skipped)


def test_mixed_float16_is_scaled_unless_told_otherwise():
    with policy("mixed_float16"):
        unset, stated = (network(sgd(0.1, **options).keras_optimizer()) for options in ({}, {"loss_scale": 1}))
        fit(unset), fit(stated)
    assert [int(model.optimizer.optimizer_function.metrics["loss_scale"]) for model in (unset, stated)] == [16, 1]
    assert [model.optimizer.get_config()["loss_scale"] for model in (unset, stated)] == [{"mode": "auto"}, 1]


def test_mixed_float16_that_is_set_after_the_optimizer_was_made():
    optimizer = sgd(0.1).keras_optimizer()
    with policy("mixed_float16"), pytest.raises(ConfigError, match="loss_scale='auto'"):
        fit(network(optimizer))


@pytest.mark.parametrize(
    ("name", "value", "ours"),
    [
        ("clipnorm", 1, "clip_tensor_norm"),
        ("gradient_transformers", [list], "clip_norm"),
        ("momentum", 0, "momentum"),
        ("clip_norm", 1, "clip_norm"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(name, value, ours):
    with pytest.raises(ConfigError, match=f"^{name}: .*ive the factory {ours}"):
        setattr(ipu_optim.sgdm(0.1).keras_optimizer(), name, value)


@keras_3
def test_an_explicit_wrapper_takes_the_scaling_over(stock):
    model = network(keras.optimizers.LossScaleOptimizer(sgd(0.1, loss_scale=512).keras_optimizer()))
    with pytest.warns(ConfigWarning, match="loss_scale is not used"):
        assert_allclose(fit(model), stock, atol=1e-6)


def test_patterns_see_layer_names():
    model = network(sgd(0.1, var_list="head/", weight_decay=1, exclude_from_weight_decay="head/bias").keras_optimizer())
    (table, kernel, bias), plain = model.get_weights(), network(keras.optimizers.SGD(0.1))
    model.train_on_batch(X, Y), plain.train_on_batch(X, Y)
    _, stepped, bias = plain.get_weights()
    for ours, expected in zip(model.get_weights(), [table, stepped - 0.1 * kernel, bias]):
        assert_allclose(ours, expected, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_constraints_hold(dtype):
    with policy(dtype):
        model = network(sgd(0.1, master_weights=True).keras_optimizer(), keras.constraints.UnitNorm())
    fit(model)
    assert_allclose(np.linalg.norm(np.float32(model.get_weights()[1]), axis=0), 1, atol=1e-3)


def test_callbacks_set_a_numeric_rate():
    def trained(optimizer):
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 2),
            keras.callbacks.ReduceLROnPlateau("loss", factor=0.3, patience=1, min_delta=100),
        ]
        model = network(optimizer)
        return np.append(fit(model, epochs=3, callbacks=callbacks), model.optimizer.get_config()["learning_rate"])

    assert_allclose(trained(sgd(0.1).keras_optimizer()), trained(keras.optimizers.SGD(0.1)), atol=1e-6)


def test_warm_up_follows_a_rate_that_was_set():
    function, weight = sgd(1.0, warmup_steps=4), tf.Variable(0.0)
    optimizer = function.keras_optimizer()
    optimizer.learning_rate = 8.0
    optimizer.iterations.assign(3)
    optimizer.apply_gradients([(tf.constant(1.0), weight)])
    assert weight.numpy() == -6


@pytest.mark.parametrize(
    "callback",
    [
        lambda: keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.5),
        lambda: keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=100),
    ],
)
def test_callbacks_cannot_set_a_schedule(callback):
    model = network(sgd(COSINE).keras_optimizer())
    with pytest.raises(TypeError, match="give the factory a number"):
        fit(model, epochs=2, callbacks=[callback()])


def test_tensorboard_logs_the_schedule(tmp_path):
    pytest.importorskip("tensorboard")
    function = sgd(COSINE)
    model = network(function.keras_optimizer())
    fit(model, validation_data=(X, Y), callbacks=[keras.callbacks.TensorBoard(str(tmp_path), profile_batch=0)])
    events = [e for path in tmp_path.glob("train/events*") for e in tf.compat.v1.train.summary_iterator(str(path))]
    (rate,) = (tf.make_ndarray(v.tensor) for e in events for v in e.summary.value if v.tag == "epoch_learning_rate")
    assert_allclose([rate, float(model.optimizer.learning_rate)], function.learning_rate_at(4), rtol=1e-5)


def test_keras_has_no_other_outputs():
    with pytest.raises(ConfigError, match="only the loss"):
        sgd(0.1, outputs=("loss", "weight")).keras_optimizer()


def test_a_custom_loop_must_scale_its_loss():
    optimizer, weight = sgd(1, loss_scale=512).keras_optimizer(), tf.Variable(0.0)
    with pytest.raises(ValueError, match="scale_loss"):
        optimizer.apply_gradients([(tf.constant(3.0), weight)])
    with tf.GradientTape() as tape:
        loss = optimizer.scale_loss(3 * weight)
    optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
    assert weight.numpy() == -3


@keras_2
def test_the_custom_loop_of_a_loss_scale_optimizer():
    optimizer, weight = sgd(1, loss_scale="dynamic").keras_optimizer(), tf.Variable(0.0)
    with tf.GradientTape() as tape:
        loss = optimizer.get_scaled_loss(3 * weight)
    (gradient,) = optimizer.get_unscaled_gradients(tape.gradient(loss, [weight]))
    optimizer.apply_gradients([(gradient, weight)])
    assert (gradient.numpy(), weight.numpy(), optimizer.loss_scale.numpy()) == (3, -3, 2**15)


@pytest.mark.processes
def test_mirrored_replicas_match_one_batch(stock, tmp_path):
    script = """if True:
        import json, sys, tensorflow as tf
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        from tests.keras_optimizer.test_fit import *
        from tests.keras_optimizer.networks import trained
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            function = sgd(0.1, loss_scale="dynamic", moving_average=0.5)
            model = network(function.keras_optimizer())
            in_parts = network(sgd(0.1, gradient_accumulation_count=4).keras_optimizer())
        assert_allclose(fit(in_parts, batch_size=6), fit(network(sgd(0.1).keras_optimizer()), 1, 16), atol=1e-6)
        weights = trained(model)
        with function.averaged_weights():
            mirrored = model.predict(X, verbose=0)
            assert_allclose(mirrored, model(X), atol=1e-6)
        model.save(sys.argv[1])
        assert_allclose(fit(keras.models.load_model(sys.argv[1])), fit(model), atol=1e-6)
        print(json.dumps(weights.tolist()))
    """
    done = python("-c", script, tmp_path / "model.h5", cwd=ROOT)
    assert_allclose(json.loads(done.stdout.splitlines()[-1]), stock, atol=1e-6)
