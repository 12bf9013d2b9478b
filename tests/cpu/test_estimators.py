"""Graphcore's estimators, on a linear regression whose gradients NumPy computes."""

import logging

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import ipu_optim
from ipu_optim import ipu
from tests import registered
from tests.harness import SEQUENTIAL

v1 = tf.compat.v1
factory = registered.factory

HAS_ESTIMATORS = hasattr(v1, "estimator")
needs_estimators = pytest.mark.skipif(not HAS_ESTIMATORS, reason="this TensorFlow has no estimators")

COUNT, REPLICAS, UPDATES = 2, 2, 3
_random = np.random.RandomState(0)
X, Y = np.float32(_random.randn(2, UPDATES * REPLICAS * COUNT, 4, 3))
KERNEL, BIAS = np.float32(_random.randn(3, 3)), np.float32(_random.randn(3))


def batches(first=0):
    return lambda: tf.data.Dataset.from_tensor_slices((X[first:], Y[first:])).repeat()


def run_config(iterations, shards=1, replicas=1, **stock):
    options = ipu.config.IPUConfig()
    options.auto_select_ipus = shards * replicas
    ipu_optim.expose_overflow(options)
    ipus = ipu.ipu_run_config.IPURunConfig(iterations, options, replicas, shards)
    return ipu.ipu_run_config.RunConfig(ipus, **stock)


def product(x, y):
    return x @ v1.get_variable("kernel", initializer=lambda *_, **__: KERNEL, shape=[3, 3], use_resource=True), y


def prediction(x):
    return x + v1.get_variable("bias", initializer=lambda *_, **__: BIAS, shape=[3], use_resource=True)


def loss_of(x, y):
    return tf.reduce_mean(tf.square(prediction(x) - y))


def pipelined(function, folder, iterations=COUNT, replicas=REPLICAS, **stock):
    def metrics(loss, guess, y):
        return {"loss": tf.reduce_mean(loss), "error": v1.metrics.mean_absolute_error(y, guess)}

    def model_fn(mode):
        last = {
            "train": loss_of,
            "eval": lambda x, y: (tf.reduce_mean(tf.square(x - y)), prediction(x), y),
            "infer": lambda x, y: {"guess": prediction(x)},
        }
        return ipu.ipu_pipeline_estimator.IPUPipelineEstimatorSpec(
            mode,
            [product, last[mode]],
            eval_metrics_fn=metrics,
            pipeline_schedule=SEQUENTIAL,
            **function.pipeline_kwargs,
        )

    config = run_config(iterations, 2, replicas, **stock)
    return ipu.ipu_pipeline_estimator.IPUPipelineEstimator(model_fn, str(folder), config)


def looped(minimize, folder, iterations=COUNT, replicas=REPLICAS, **spec):
    def model_fn(features, labels, mode):
        x, _ = product(features, labels)
        if mode == "infer":
            return v1.estimator.EstimatorSpec(mode, predictions=prediction(x))
        if mode == "train":
            loss = loss_of(x, labels)
            return ipu.ipu_estimator.IPUEstimatorSpec(mode, loss=loss, train_op=minimize(loss), **spec)
        guess = prediction(x)
        metrics = {"error": v1.metrics.mean_absolute_error(labels, guess)}
        return v1.estimator.EstimatorSpec(mode, loss=tf.reduce_mean(tf.square(guess - labels)), eval_metric_ops=metrics)

    return ipu.ipu_estimator.IPUEstimator(model_fn, str(folder), run_config(iterations, replicas=replicas))


def accumulating(function):
    return lambda loss: ipu.optimizers.GradientAccumulationOptimizerV2(function.optimizer(), COUNT).minimize(loss)


def gradients(kernel, bias, update):
    x, y = (each.reshape(UPDATES, -1, 3)[update] for each in (X, Y))
    error = 2 * (x @ kernel + bias - y) / y.size
    return [x.T @ error, error.sum(0)]


def weights_of(estimator):
    return np.concatenate([estimator.get_variable_value(name).ravel() for name in ("kernel", "bias")])


def by_momentum():
    weights, velocities = [KERNEL, BIAS], [0, 0]
    for update in range(UPDATES):
        velocities = [0.9 * v + g for v, g in zip(velocities, gradients(*weights, update))]
        weights = [w - 0.1 * v for w, v in zip(weights, velocities)]
    return np.concatenate([weight.ravel() for weight in weights])


@needs_estimators
def test_every_factory_in_both_estimators_and_across_a_checkpoint(factory, tmp_path):
    weights, alone = [tf.Variable(KERNEL, name="kernel"), tf.Variable(BIAS, name="bias")], factory(0.05).optimizer()
    for update in range(UPDATES):
        alone.apply_gradients(zip(map(tf.constant, gradients(*(w.numpy() for w in weights), update)), weights))
    expected = np.concatenate([weight.numpy().ravel() for weight in weights])
    distance = np.abs(expected - np.concatenate([KERNEL.ravel(), BIAS])).max()
    assert distance > 1e-4

    function = factory(0.05, loss_scale=512, gradient_accumulation_count=COUNT)
    pipelined(function, tmp_path).train(batches(), steps=COUNT)
    resumed = looped(accumulating(function), tmp_path).train(batches(COUNT * REPLICAS), max_steps=COUNT * UPDATES)
    assert_allclose(weights_of(resumed), expected, rtol=0, atol=1e-3 * distance + 1e-6)


@needs_estimators
def test_a_pipeline_trains_evaluates_and_predicts(tmp_path):
    function = ipu_optim.sgdm(0.1, loss_scale={"growth_interval": 1}, gradient_accumulation_count=COUNT)
    estimator = pipelined(function, tmp_path, COUNT * UPDATES, save_summary_steps=1)
    estimator.train(batches(), steps=COUNT * UPDATES)
    assert_allclose(weights_of(estimator), by_momentum(), atol=1e-5)

    guesses = X @ estimator.get_variable_value("kernel") + estimator.get_variable_value("bias")
    result = estimator.evaluate(batches(), steps=COUNT * UPDATES)
    assert (result["global_step"], estimator.get_variable_value("global_step")) == (12, 6)
    assert result["error"] == pytest.approx(np.abs(guesses - Y).mean(), 1e-5)
    predicted = [each["guess"] for each in estimator.predict(batches(), num_predictions=len(X))]
    assert_allclose(predicted, guesses, atol=1e-5)


@needs_estimators
@pytest.mark.parametrize("kind", ["pipelined", "looped"])
def test_the_logged_loss_is_the_true_mean(kind, tmp_path):
    function = ipu_optim.sgd(0.1, loss_scale=512, gradient_accumulation_count=COUNT)
    estimator = pipelined(function, tmp_path) if kind == "pipelined" else looped(accumulating(function), tmp_path)
    estimator.train(batches(), steps=COUNT)
    events = [event for file in tmp_path.glob("events.*") for event in v1.train.summary_iterator(str(file))]
    logged = [value.simple_value for event in events for value in event.summary.value if value.tag == "loss"]
    assert logged == [pytest.approx(np.square(X @ KERNEL + BIAS - Y)[: COUNT * REPLICAS].mean(), 1e-5)]


@needs_estimators
def test_a_loop_trains_evaluates_and_predicts(tmp_path):
    """With one replica the factory accumulates by itself, here over several loops and two calls of train."""
    function = ipu_optim.sgdm(0.1, loss_scale=512, gradient_accumulation_count=COUNT * REPLICAS)
    estimator = looped(lambda loss: function.optimizer().minimize(loss), tmp_path, iterations=3, replicas=1)
    estimator.train(batches(), steps=3).train(batches(3), steps=len(X) - 3)
    assert_allclose(weights_of(estimator), by_momentum(), atol=1e-5)

    guesses = X @ estimator.get_variable_value("kernel") + estimator.get_variable_value("bias")
    result = estimator.evaluate(batches(), steps=len(X))
    assert [result["loss"], result["error"]] == pytest.approx(
        [np.square(guesses - Y).mean(), np.abs(guesses - Y).mean()], 1e-5
    )
    assert_allclose(list(estimator.predict(batches(), num_predictions=Y.size // 3)), guesses.reshape(-1, 3), atol=1e-5)


@needs_estimators
def test_a_host_call_and_a_logging_hook_see_each_step(tmp_path, caplog):
    hook = ipu.ipu_session_run_hooks.IPULoggingTensorHook(every_n_iter=1)

    def model_fn(features, mode, params):
        def add(x):
            return v1.get_variable("total", initializer=0.0).assign_add(x)

        loss = tf.reduce_sum(features) * params["batch_size"]
        return ipu.ipu_estimator.IPUEstimatorSpec(
            mode, loss=loss, train_op=hook.log({"seen": loss}), host_call=(add, [loss]), training_hooks=[hook]
        )

    estimator = ipu.ipu_estimator.IPUEstimator(model_fn, str(tmp_path), run_config(1), train_batch_size=2)
    with caplog.at_level(logging.INFO, "tensorflow"):
        estimator.train(lambda params: tf.data.Dataset.from_tensor_slices([1.0, 2.0, 4.0]), steps=3)
    assert estimator.get_variable_value("total") == 14
    assert [line.split()[2] for line in caplog.messages if line.startswith("seen = ")] == ["2.0", "4.0", "8.0"]


@needs_estimators
@pytest.mark.parametrize(
    ("minimize", "message"),
    [
        (lambda loss: v1.train.GradientDescentOptimizer(0.1).minimize(loss), "must find a sum"),
        (lambda loss: ipu_optim.sgd(0.1, gradient_accumulation_count=2).optimizer().minimize(loss), "wrap that in"),
        (lambda loss: ipu_optim.sgd(0.1).optimizer().minimize(loss, v1.train.get_global_step()), "global step"),
    ],
    ids=["no exchange", "an exchange in a branch", "the global step"],
)
def test_a_step_that_the_sdk_refuses(minimize, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        looped(minimize, tmp_path).train(batches(), steps=COUNT)


@needs_estimators
def test_a_pipeline_that_advances_the_global_step_is_warned(tmp_path):
    class Counting:
        @property
        def pipeline_kwargs(self):
            step = v1.train.get_global_step()
            return ipu_optim.sgd(0.1, global_step=step, gradient_accumulation_count=COUNT).pipeline_kwargs

    with pytest.raises(ValueError, match="changes the global step"):
        pipelined(Counting(), tmp_path).train(batches(), steps=COUNT)


@needs_estimators
def test_counts_that_do_not_fit(tmp_path):
    function = ipu_optim.sgd(0.1, gradient_accumulation_count=COUNT)
    with pytest.raises(ValueError, match="multiple of gradient_accumulation_count, which is 2"):
        pipelined(function, tmp_path, iterations=3).train(batches(), steps=3)
    with pytest.raises(ValueError, match="multiple of iterations_per_loop, which is 2"):
        pipelined(function, tmp_path).train(batches(), steps=3)
    with pytest.raises(ValueError, match="Give the number of steps"):
        pipelined(function, tmp_path).train(batches())
    with pytest.raises(ValueError, match="auto_select_ipus = 4"):
        ipu.ipu_run_config.IPURunConfig(num_replicas=2, num_shards=2)


@pytest.mark.skipif(HAS_ESTIMATORS, reason="this TensorFlow has estimators")
@pytest.mark.parametrize(
    "make",
    [
        lambda: ipu.ipu_run_config.RunConfig(),
        lambda: ipu.ipu_estimator.IPUEstimator(print),
        lambda: ipu.ipu_estimator.IPUEstimatorSpec("train"),
        lambda: ipu.ipu_pipeline_estimator.IPUPipelineEstimator(print),
    ],
)
def test_the_error_says_why_they_are_missing(make):
    with pytest.raises(ipu_optim.BackendError, match=r"TensorFlow removed in 2\.16"):
        make()
