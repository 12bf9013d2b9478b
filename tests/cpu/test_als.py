"""Graphcore's automatic loss scaling and its Keras accumulator, against NumPy."""

import json
import warnings

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import IpuWarning, ipu
from ipu_optim._compat.keras import IS_KERAS_3, keras
from ipu_optim.cpu._compat import wrapped
from ipu_optim.cpu.keras import layers, optimizers
from ipu_optim.cpu.keras.optimizers import ALSGradientAccumulationOptimizer, ALSOptimizer
from tests.cpu.programs import refused
from tests.harness import Runner, configure

FAMILIES = list(dict.fromkeys(filter(None, [keras.optimizers, wrapped.version_2])))
SGD = FAMILIES[-1].SGD


def train(make, gradients, *, dtype="float16", replicas=1, count=1, activations=None):
    """Return the weight and the scale after each update. A micro-batch's true gradient is one row of `gradients`."""
    gradients = np.asarray(gradients, dtype)
    with Runner("eager") as runner:
        optimizer = make()
        weight = keras.layers.Layer(dtype=dtype).add_weight(name="w", shape=gradients.shape[1:], initializer="zeros")
        infeed = runner.infeed((gradients, gradients if activations is None else np.asarray(activations, dtype)))

        def step(gradient, activation):
            loss = tf.reduce_sum(tf.cast(weight, tf.float32) * tf.cast(gradient, tf.float32))
            captured = {} if activations is None else {"captured_grads": {"a": [activation]}}
            optimizer.apply_gradients(zip(optimizer.get_gradients(loss, [weight]), [weight]), **captured)
            return []

        run = runner.compile(lambda: ipu.loops.repeat(count, step, [], infeed), replicas)
        history = []
        for _ in range(len(gradients) // count // replicas):
            run()
            history.append((weight.numpy(), float(getattr(optimizer, "loss_scaling_factor", 1))))
    weights, scales = zip(*history)
    return np.float64(weights), list(scales), optimizer


def clipping(wrapper, value):
    wrapper.clipvalue = value
    return wrapper


def quietly(make):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", IpuWarning)
        return make()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_scale_follows_the_large_gradients_and_changes_no_step(family):
    gradients = [[1, -2]] * 9 + [[1, -1024]] + [[1, -2]] * 5
    options = {"update_frequency": 2, "increase_factor": 4, "max_loss_scaling_factor": 64}
    weights, scales, optimizer = train(lambda: ALSOptimizer(family.SGD(0.5), **options), gradients)
    assert scales == [1, 1, 4, 4, 4, 16, 16, 16, 16, 16, 16, 4, 4, 4, 16]
    np.testing.assert_array_equal(weights, -0.5 * np.cumsum(gradients, 0))
    assert (int(optimizer.iterations.numpy()), float(optimizer.previous_loss_scaling_factor)) == (15, 4)


@pytest.mark.representatives(1)
@pytest.mark.parametrize(
    ("options", "dtype", "histogram", "scale"),
    [
        ({}, "float16", [6, 2], 2),
        ({"accumulate_statistics_over_update_period": False}, "float16", [0, 0], 8),
        ({"captured_grads_only": True}, "float16", [4, 0], 8),
        ({"lpf_alpha": 0.75}, "float16", [1.5, 0.5], 2),
        ({"ratio_threshold": 0.2}, "float16", [6, 2], 8),
        ({"histogram_bin_edge": 20000}, "float16", [8, 0], 8),
        ({}, "float32", [0, 0], 8),
    ],
)
def test_what_is_counted(options, dtype, histogram, scale):
    def make():
        return ALSOptimizer(SGD(0.5), 4, 2, **options)

    gradients, activations = [[1, 4096], [1, -4096], [1, 1]], [[1, 1]] * 3
    *_, optimizer = train(make, gradients[:2], dtype=dtype, activations=activations[:2])
    assert optimizer.histogram.numpy().tolist() == histogram
    assert train(make, gradients, dtype=dtype, activations=activations)[1] == [4, 4, scale]


def test_the_scale_stays_at_least_one_and_an_option_can_change_later():
    _, scales, optimizer = train(lambda: ALSOptimizer(SGD(0.0), 2, 1), [[9000]] * 3)
    assert scales == [1, 1, 1]
    optimizer.histogram_bin_edge = 30000
    assert (float(optimizer.loss_scaling_factor), optimizer.get_config()["histogram_bin_edge"]) == (2, 30000)


@pytest.mark.parametrize("family", FAMILIES)
def test_clipping_sees_the_true_gradient_if_it_is_set_after_wrapping(family):
    weights, *_ = train(lambda: clipping(ALSOptimizer(family.SGD(1.0), 64), 2.0), [[1, 5]])
    assert weights.tolist() == [[-1, -2]]
    with pytest.warns(IpuWarning, match="erases the clipvalue"):
        weights, *_ = train(lambda: ALSOptimizer(family.SGD(1.0, clipvalue=2.0), 64), [[1, 5]])
    assert weights.tolist() == [[-1, -5]]


def test_replicas_drift_apart_as_on_an_ipu():
    with pytest.warns(IpuWarning, match="drift"):
        weights, *_ = train(lambda: ALSOptimizer(SGD(1.0)), [[1], [10]], replicas=2)
    assert weights.tolist() == [[-1]]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_wrapped_optimizer_stays_at_its_first_step(family):
    schedule = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    with pytest.warns(IpuWarning, match="schedule at the first step"):
        weights, *_ = train(lambda: ALSOptimizer(family.SGD(schedule)), [[1]] * 3)
    assert weights.ravel().tolist() == [-1, -2, -3]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("method", "share"), [("sum", 1), ("running_mean", 0.5)])
def test_accumulation_sums_replicas_and_clips_each_micro_batch(family, method, share):
    def make():
        return clipping(optimizers.GradientAccumulationOptimizer(family.SGD(1.0), 2, reduction_method=method), 4.0)

    weights, *_ = train(make, [[1], [2], [3], [4]] * 2, replicas=2, count=2)
    assert weights.ravel().tolist() == [-(3 + 4) * share, -2 * (3 + 4) * share]


def test_the_scale_is_reviewed_by_updates_when_it_accumulates():
    def make():
        return ALSGradientAccumulationOptimizer(ALSOptimizer(SGD(1.0), 8, 2), 2, dtype=tf.float32)

    weights, scales, optimizer = train(make, [[1], [2]] * 4, count=2)
    assert (weights.ravel().tolist(), scales) == ([-3, -6, -9, -12], [8, 8, 16, 16])
    assert (optimizer.histogram.numpy().tolist(), int(optimizer.als_optimizer.iterations.numpy())) == ([1, 0], 4)
    assert ALSGradientAccumulationOptimizer(optimizer.als_optimizer, 1) is optimizer.als_optimizer


def sgd_with_momentum(gradient, scale, previous, state):
    state["m"] = 0.5 * scale / previous * state.get("m", 0) + gradient
    return state["m"] / scale


def adam(gradient, scale, previous, state):
    state["m"] = 0.9 * scale * state.get("m", 0) + 0.1 * gradient
    state["v"] = 0.999 * scale**2 * state.get("v", 0) + 0.001 * gradient**2
    return 0.001**0.5 / 0.1 * state["m"] / (np.sqrt(state["v"]) + 1e-7 * scale)


def centered_rmsprop(gradient, scale, previous, state):
    state["m"] = 0.5 * state.get("m", 0) + np.sign(gradient) / 2**0.5
    return state["m"]


@pytest.mark.representatives(2)
@pytest.mark.parametrize(
    ("kind", "options", "direction"),
    [
        (optimizers.ALSOptimizerSGD, {}, lambda gradient, scale, *_: gradient / scale),
        (optimizers.ALSOptimizerSGD, {"momentum": 0.5}, sgd_with_momentum),
        (optimizers.ALSOptimizerAdam, {}, adam),
        (optimizers.ALSOptimizerRMSProp, {}, lambda gradient, *_: np.sign(gradient)),
        (optimizers.ALSOptimizerRMSProp, {"momentum": 0.5, "centered": True}, centered_rmsprop),
    ],
)
def test_a_variant_has_graphcores_formula_and_says_where_that_is_wrong(kind, options, direction):
    gradients = np.float64([[1, -2], [3, 1], [2, 2], [-1, 4]])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", IpuWarning)
        weights, scales, _ = train(lambda: kind(0.25, update_frequency=2, **options), gradients, dtype="float32")
    assert any(each.category is IpuWarning for each in caught) == (kind.__name__[-3:] != "SGD" or bool(options))
    assert scales == [1, 1, 2, 2]
    state = {}
    steps = [direction(g * before, after, 1, state) for g, before, after in zip(gradients, [1, *scales], scales)]
    np.testing.assert_allclose(weights, -0.25 * np.cumsum(steps, 0), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        *[lambda family=family: ALSOptimizer(family.SGD(0.5), 4, lpf_alpha=0.5) for family in FAMILIES],
        lambda: ALSGradientAccumulationOptimizer(ALSOptimizer(SGD(0.5)), 2, dtype=tf.float32, reduction_method="mean"),
        lambda: optimizers.ALSOptimizerAdam(0.5, update_frequency=3),
        lambda: optimizers.ALSOptimizerRMSProp(0.5, momentum=0.5),
    ],
)
def test_a_config_gives_the_same_optimizer_with_a_rate_that_can_be_set(make):
    original = quietly(make)
    text = json.dumps(keras.optimizers.serialize(original), default=float)
    copy = quietly(lambda: keras.optimizers.deserialize(json.loads(text)))
    assert (type(copy), copy.get_config()) == (type(original), original.get_config())
    config = original.get_config()
    assert quietly(lambda: type(original).from_config(config)).get_config() == config
    copy.learning_rate = 0.25
    assert (copy.lr.numpy(), original.learning_rate.numpy()) == (0.25, 0.5)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ALSOptimizer(SGD(), 3), ValueError, "initial_loss_scaling_factor is 3: give a power of two"),
        (lambda: ALSOptimizer(SGD(), update_frequency=0), ValueError, "at least 1"),
        (lambda: ALSOptimizer(SGD(), ratio_threshold=1), ValueError, "less than 1"),
        (lambda: ALSOptimizer(SGD(), 16384), ValueError, "give more than 32768"),
        (lambda: ALSOptimizer("sgd"), TypeError, "an optimizer of tf.keras"),
        (lambda: ALSOptimizer(ipu_optim.sgd(1.0).keras_optimizer()), TypeError, "scales the loss itself"),
        (lambda: ALSGradientAccumulationOptimizer(SGD(), 2), ValueError, "Wrap it in an ALSOptimizer"),
        (lambda: optimizers.GradientAccumulationOptimizer(ALSOptimizer(SGD()), 2), TypeError, "use ALSGradient"),
        (lambda: setattr(ALSOptimizer(SGD()), "loss_scaling_factor", 2), ValueError, "can only be read"),
        (lambda: layers.CaptureActivationGradients(keras.layers.Flatten()), ValueError, "Use CaptureUpstream"),
        *[(lambda: ALSOptimizer(SGD(use_ema=True)), ValueError, "cannot honor use_ema")] * IS_KERAS_3,
    ],
)
def test_what_is_refused(make, error, message):
    with refused(error, message):
        make()


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (layers.CaptureUpstreamGradients, {"d_cug": [[3, 5]]}),
        (layers.CaptureActivationGradients, {"d_cag_activation": [[3, 0]]}),
    ],
)
def test_a_layer_captures_its_gradients_also_after_saving(kind, expected, tmp_path):
    original = keras.Sequential([keras.Input([1]), kind(keras.layers.Dense(2, "relu", name="d"))])
    original.set_weights([np.float32([[1, -1]]), np.zeros(2)])
    paths = [str(tmp_path / name) for name in ("model.h5", "model.keras" if IS_KERAS_3 else "saved_model")]
    for path in paths:
        original.save(path)
    for model in [original, *map(keras.models.load_model, paths)]:
        with ipu.eager.backprop.GradientCaptureTape() as tape:
            loss = tf.reduce_sum(model(tf.constant([[2.0]])) * [3, 5])
        assert tape.gradient(loss, model.trainable_weights)[0].numpy().tolist() == [[6, 0]]
        assert {tag: found[0].numpy().tolist() for tag, found in tape.captured_gradients.items()} == expected


def model_with(optimizer, *, staged=False, count=1, **options):
    """Two float16 weights of 1, so that each gradient is the input. Only the activation between them is captured."""
    dense = [keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype="float16") for _ in range(2)]
    model = keras.Sequential([keras.Input([1]), layers.CaptureUpstreamGradients(dense[0]), dense[1]])
    if staged:
        model.set_pipeline_stage_assignment([0, 1])
        model.set_pipelining_options(count)
    elif count > 1:
        model.set_gradient_accumulation_options(count, **options)
    model.compile(optimizer, lambda _, y: tf.cast(y, tf.float32), steps_per_execution=count)
    return model


def fit(model, batches):
    data = np.ones([batches, 1], np.float32)
    model.fit(data, data, batch_size=1, verbose=0)
    return [weight.item() for weight in model.get_weights()]


@pytest.mark.representatives(1)
@pytest.mark.parametrize(("staged", "count"), [(False, 1), (False, 4), (True, 4)])
def test_fit_scales_unscales_and_counts_captured_gradients(staged, count):
    configure(1 + staged)
    with ipu.ipu_strategy.IPUStrategy().scope():
        model = model_with(ALSOptimizer(SGD(0.25 / count), 8, 2, histogram_bin_edge=5), staged=staged, count=count)
        assert fit(model, count) == [0.75, 0.75]
        assert model.optimizer.histogram.numpy().tolist() == [0, 3]
        np.testing.assert_allclose(fit(model, 2 * count), [0.75**3] * 2)
        assert float(model.optimizer.loss_scaling_factor) == 4


def test_a_stock_optimizer_passes_over_captured_gradients():
    configure(1)
    with ipu.ipu_strategy.IPUStrategy().scope():
        assert fit(model_with(keras.optimizers.SGD(0.25)), 1) == [0.75, 0.75]


def test_fit_can_accumulate_with_the_keras_wrapper():
    configure(1)
    with ipu.ipu_strategy.IPUStrategy().scope():
        model = model_with(SGD(0.125, clipvalue=0.5), count=2, use_v2_gradient_accumulation_optimizer=True)
        with pytest.warns(IpuWarning, match="erases the clipvalue"):
            assert fit(model, 4) == [0.75**2] * 2


def test_a_checkpoint_has_the_scale_and_the_slots(tmp_path):
    configure(1)
    path = str(tmp_path / ("model.weights.h5" if IS_KERAS_3 else "model"))
    with ipu.ipu_strategy.IPUStrategy().scope():
        first, second = (model_with(ALSOptimizer(SGD(0.125, 0.5), 1, 1)) for _ in range(2))
        fit(first, 3), fit(second, 1)
        first.save_weights(path)
        second.load_weights(path)
        assert fit(second, 2) == fit(first, 2)
        assert float(second.optimizer.loss_scaling_factor) == 32
