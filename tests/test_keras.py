"""`keras_optimizer()` in whichever Keras is installed, and driven as Graphcore's Keras drives it."""

import contextlib
import json
import warnings

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import ipu_optim
from ipu_optim import ConfigError, ConfigWarning, IpuWarning, adam, ipu, sgd, sgdm
from ipu_optim._compat.keras import IS_KERAS_3, keras
from ipu_optim.step import variables
from tests.harness import train
from tests.shared import ROOT, python

keras_2 = pytest.mark.skipif(IS_KERAS_3, reason="concerns Keras 2")
keras_3 = pytest.mark.skipif(not IS_KERAS_3, reason="concerns Keras 3")

X = np.random.RandomState(0).randint(0, 5, (16, 3))  # Rows repeat, and their gradients are sparse.
Y = np.random.RandomState(1).randn(16, 2).astype(np.float32)
COSINE = {"schedule": "cosine", "initial": 0.05, "decay_steps": 10}
RECENT = hasattr(keras.optimizers, "AdamW")  # The optimizers were rewritten after Keras 2.6.
FORMATS = ["model.keras", "model.h5"] if IS_KERAS_3 else ["saved_model", "model.h5"]


def network(optimizer, constraint=None, **options):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input([3], dtype="int32"),
            layers.Embedding(5, 4, name="table"),
            layers.Flatten(),
            layers.Dense(2, name="head", kernel_constraint=constraint),
        ]
    )
    model.set_weights([np.random.RandomState(2).randn(*w.shape) / 3 for w in model.weights])
    model.compile(optimizer=optimizer, loss="mse", **options)
    return model


def fit(model, epochs=1, batch_size=4, **options):
    model.fit(X, Y, batch_size=batch_size, epochs=epochs, shuffle=False, verbose=0, **options)
    return flat(model)


def flat(model):
    return np.concatenate([np.float32(w).ravel() for w in model.get_weights()])


@contextlib.contextmanager
def policy(name):
    keras.mixed_precision.set_global_policy(name)
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy("float32")


@pytest.fixture(scope="module")
def stock():
    """The weights after an epoch of Keras's own SGD."""
    return fit(network(keras.optimizers.SGD(0.1)))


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


def test_mixed_float16_without_a_scale_warns():
    with policy("mixed_float16"), pytest.warns(ConfigWarning, match="loss_scale='dynamic'"):
        sgd(0.1).keras_optimizer()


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


def test_keras_settings_are_not_ignored():
    optimizer = sgd(0.1).keras_optimizer()
    optimizer.clipnorm = 1.0
    with pytest.raises(ConfigError, match="clip_tensor_norm"):
        optimizer.apply_gradients([(tf.constant(1.0), tf.Variable(0.0))])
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


def stateful():
    """Has every kind of state, and after an epoch is in the middle of an accumulation and of a growth interval."""
    options = {"gradient_accumulation_count": 3, "moving_average": 0.5, "state_dtype": {"m": "float16"}}
    return adam(COSINE, loss_scale={"initial": 8, "growth_interval": 2}, **options).keras_optimizer()


def outcome(model):
    """Train on, and return the weights, their average and the loss scale."""
    weights, function = fit(model, epochs=2), model.optimizer.optimizer_function
    with function.averaged_weights():
        return [*weights.tolist(), *flat(model).tolist(), float(function.metrics["loss_scale"])]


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
        from tests.test_keras import outcome
        print(json.dumps([outcome(model) for model in models]))
    """
    resumed = json.loads(python("-c", script, *paths, cwd=ROOT).stdout.splitlines()[-1])
    assert resumed == [outcome(model)] * len(paths)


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
    assert int(resumed.optimizer.iterations) == 1
    assert outcome(resumed) == outcome(model)


@pytest.mark.parametrize("name", FORMATS)
def test_saving_with_16_bit_weights_and_a_rate_that_was_set(name, tmp_path):
    with policy("float16"):
        model = network(sgdm(0.1, master_weights=True, state_dtype="bfloat16").keras_optimizer())
    model.optimizer.learning_rate = 0.01
    fit(model)
    model.save(str(tmp_path / name))
    assert_array_equal(fit(keras.models.load_model(str(tmp_path / name))), fit(model))


@pytest.mark.skipif(keras.Model.__module__.split(".")[0] != "tf_keras", reason="concerns tf-keras")
def test_a_format_that_drops_the_state_warns(tmp_path):
    with pytest.warns(ConfigWarning, match="as a SavedModel"):
        network(adam(0.1).keras_optimizer()).save(str(tmp_path / "model.keras"))


def test_a_weight_without_a_gradient_keeps_the_saved_layout():
    used, unused = tf.Variable(1.0), tf.Variable(2.0)
    function = adam(0.1, moving_average=0.5)
    optimizer = function.keras_optimizer()
    optimizer.apply_gradients([(None, unused), (tf.constant(1.0), used)])
    names = [v.name.split(":")[0] for v in (optimizer.variables if IS_KERAS_3 else optimizer.weights)]
    assert names[-6:] == [f"weight_{i}.{slot}" for i in (0, 1) for slot in ("average", "m", "v")]
    with function.averaged_weights():
        assert_allclose([used, unused], [0.95, 2], rtol=1e-5)


@keras_3
def test_state_that_does_not_fit_is_reported(tmp_path):
    model, other = network(adam(0.1).keras_optimizer()), network(sgdm(0.1).keras_optimizer())
    fit(model), fit(other)
    model.save_weights(tmp_path / "model.weights.h5")
    with pytest.warns(ConfigWarning, match=r"weight_0.momentum is absent in the file and \(5, 4\) here"):
        other.load_weights(tmp_path / "model.weights.h5")
    assert_array_equal(flat(other), flat(model))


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
        lambda loss: ipu.pipelining_ops.OptimizerFunctionOutput(GraphcoreShim(optimizer), loss),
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


def test_mirrored_replicas_match_one_batch(stock, tmp_path):
    script = """if True:
        import json, sys, tensorflow as tf
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        from tests.test_keras import *
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            function = sgd(0.1, loss_scale="dynamic", moving_average=0.5)
            model = network(function.keras_optimizer())
        weights = fit(model)
        with function.averaged_weights():
            mirrored = model.predict(X, verbose=0)
            assert_allclose(mirrored, model(X), atol=1e-6)
        model.save(sys.argv[1])
        assert_allclose(fit(keras.models.load_model(sys.argv[1])), fit(model), atol=1e-6)
        print(json.dumps(weights.tolist()))
    """
    done = python("-c", script, tmp_path / "model.h5", cwd=ROOT)
    assert_allclose(json.loads(done.stdout.splitlines()[-1]), stock, atol=1e-6)
