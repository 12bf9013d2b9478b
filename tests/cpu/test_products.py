"""Dense layers whose gradient is taken as one product per window."""

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import IpuWarning
from ipu_optim.cpu._engine import products
from tests.cpu.programs import Outfeed, pipelining, plain, v1
from tests.harness import SEQUENTIAL, Runner, train

COUNT, ROWS, RATE = 3, 2, 0.01
SHAPES = [(2, 16), (16, 24), (24,), (24, 20)]  # The first is too small to gain, and the third is a bias.


@pytest.fixture
def multiplied(monkeypatch):
    """The shapes of the gradients that were built as one product."""
    shapes, total = set(), products.total

    def spy(xs, dys):
        shapes.add((xs.shape[-1], dys.shape[-1]))
        return total(xs, dys)

    monkeypatch.setattr(products, "total", spy)
    return shapes


def problem(replicas=1):
    """Return initial weights, and the micro-batches of two updates."""
    random = np.random.RandomState(0)
    weights = [random.randn(*shape).astype("f") / 4 for shape in SHAPES]
    return weights, random.randn(2 * COUNT * replicas, ROWS, 2).astype("f")


def on_the_fallback(mode, initial, data, replicas=1, count=lambda: COUNT, **options):
    with Runner(mode) as runner:
        a, b, bias, c = weights = [tf.Variable(x, name=name) for x, name in zip(initial, ["a", "b", "bias", "c"])]
        stages = [lambda x: tf.tanh(x @ a @ b + bias), lambda h: tf.reduce_sum((h @ c) ** 2) / 2]
        options.update(infeed_queue=runner.infeed(data), outfeed_queue=Outfeed(), pipeline_schedule=SEQUENTIAL)
        runner.compile(lambda: pipelining.pipeline(stages, count(), repeat_count=2, **options), 2 * replicas)()
        return runner.read(weights)


def in_numpy(weights, windows, rate):
    for x in windows:
        a, b, bias, c = weights
        hidden = np.tanh(x @ a @ b + bias)
        inner = hidden @ c @ c.T * (1 - hidden**2)
        gradients = [x.T @ inner @ b.T, (x @ a).T @ inner, inner.sum(0), hidden.T @ hidden @ c]
        weights = [w - rate * g for w, g in zip(weights, gradients)]
    return weights


def assert_close(actual, expected):
    for ours, right in zip(actual, expected):
        np.testing.assert_allclose(ours, right, atol=1e-6)


def ungated():
    """A hand-written function that reduces nothing over replicas, and leaves its gradients as they are."""
    return plain(v1.train.GradientDescentOptimizer(RATE), compute_gradients_kwargs={"gate_gradients": 0})


@pytest.mark.representatives(1)
@pytest.mark.parametrize("replicas", [1, 2])
def test_products_among_other_gradients_match_numpy(replicas, multiplied, mode):
    initial, data = problem(replicas)
    function = ipu_optim.sgd(learning_rate=RATE, gradient_accumulation_count=COUNT, loss_scale=128)
    weights = on_the_fallback(mode, initial, data, replicas, optimizer_function=function)
    assert multiplied == {(16, 24), (24, 20)}
    assert_close(weights, in_numpy(initial, data.reshape(2, -1, 2), RATE / COUNT / replicas))


def test_a_product_that_is_not_finite_skips_the_update(multiplied, mode):
    initial, data = problem()
    data[1, 0, 0] = np.nan
    function = ipu_optim.sgd(learning_rate=RATE, gradient_accumulation_count=COUNT, loss_scale="dynamic")
    weights = on_the_fallback(mode, initial, data, optimizer_function=function)
    assert multiplied
    assert_close(weights, in_numpy(initial, data.reshape(2, -1, 2)[1:], RATE / COUNT))


@pytest.mark.parametrize(
    ("options", "rate"),
    [
        ({"reduction_method": "mean"}, RATE / COUNT),
        ({"reduction_method": "running_mean"}, RATE / COUNT),
        ({"count": lambda: v1.placeholder_with_default(COUNT, [])}, RATE),
    ],
)
def test_means_and_a_count_known_at_run_time_add_one_by_one(options, rate, multiplied):
    initial, data = problem()
    weights = on_the_fallback("graph", initial, data, optimizer_function=ungated(), **options)
    assert not multiplied
    assert_close(weights, in_numpy(initial, data.reshape(2, -1, 2), rate))


def test_drift_is_seen_through_a_product(multiplied):
    with pytest.warns(IpuWarning, match="a:0, b:0, bias:0, c:0"):
        on_the_fallback("graph", *problem(2), replicas=2, optimizer_function=ungated())
    assert multiplied


@pytest.mark.parametrize(("size", "expected"), [(2**-13, 0), (1, 6), (150, 135000), (200, np.nan)])
def test_a_float16_product_is_rounded_in_its_micro_batch_and_not_in_the_sum(size, expected, multiplied):
    with Runner("graph") as runner:
        weight, total = tf.Variable(np.zeros((8, 8), np.float16)), tf.Variable(tf.zeros([8, 8]), trainable=False)
        optimizer = v1.train.GradientDescentOptimizer(1)
        optimizer.apply_gradients = lambda pairs: total.assign(pairs[0][0])
        stages = [lambda x: x @ weight, lambda y: tf.reduce_sum(tf.cast(y, tf.float32)) * size]
        options = {"inputs": [np.full((ROWS, 8), size, np.float16)], "pipeline_schedule": SEQUENTIAL}
        function = plain(optimizer, compute_gradients_kwargs={"gate_gradients": 0})
        runner.compile(
            lambda: pipelining.pipeline(
                stages, COUNT, tf.float32, optimizer_function=function, outfeed_mask=[True], **options
            ),
            2,
        )()
        np.testing.assert_allclose(runner.read(total), expected, rtol=1e-3)
    assert not multiplied


@pytest.mark.parametrize(
    ("rows", "count", "dtype", "expected"),
    [
        (2, 8, tf.float32, True),
        (2, 9, tf.float32, False),  # The factors would outgrow the limit.
        (2, 1, tf.float32, False),
        (None, 8, tf.float32, False),
        (2, 8, tf.float16, False),
    ],
)
def test_when_factors_are_kept(rows, count, dtype, expected):
    with tf.Graph().as_default():
        x = v1.placeholder(dtype, [rows, 8])
        assert bool(products.factors(tf.matmul(x, x, transpose_a=True), count)) is expected


@pytest.mark.representatives(1)
@pytest.mark.parametrize("method", ["sum", "running_mean"])
def test_small_gradients_of_all_kinds_come_back_to_their_own_weights(method, mode):
    shapes = [(3,), (2, 3), (), (5,), (2, 1), (3, 2), (9000,), (2, 2, 2), (1,)]
    gradients = [np.random.default_rng(i).normal(size=(COUNT, *shape)) for i, shape in enumerate(shapes)]
    weights = train(plain(), gradients, mode, count=COUNT, reduction_method=method).weights
    assert_close(weights, [-g.sum(0) if method == "sum" else -g.mean(0) for g in gradients])
