"""Accumulating and exchanging in float16, and under each of a pipeline's reductions."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from ipu_optim import ConfigError, sgd
from ipu_optim.replicas.processes import packed_mean
from tests import registered
from tests.harness import train
from tests.sdk import stand_in
from tests.test_restoring import resumed
from tests.test_sharing import Loop

factory = registered.factory
HALF = {"gradient_dtype": "float16"}


@pytest.fixture(params=["fallback", "stand-in"])
def backend(request):
    with stand_in.in_use() if request.param == "stand-in" else contextlib.nullcontext() as sdk:
        yield sdk


@pytest.mark.representatives(3)
@pytest.mark.parametrize("method", ["sum", "mean", "running_mean"])
@pytest.mark.parametrize(
    ("options", "right"),
    [
        ({"gradient_accumulation_count": 4}, -3),
        ({"gradient_accumulation_count": 4, "reduction": "sum"}, -12),
        ({"reduction": "sum"}, -12),
        ({"gradient_accumulation_count": 4, "loss_scale": 8, "clip_value": 2.5}, -2.5),
        ({"gradient_accumulation_count": 4, "loss_scale": 8192, **HALF}, -3),
    ],
)
def test_every_reduction_gives_the_same_update(backend, method, options, right):
    pipeline = {"count": 4, "reduction_method": method, "gradient_accumulation_dtype": tf.float32}
    assert_allclose(train(sgd(1, **options), [[1, 2, 3, 6]], "graph", **pipeline).w, right, rtol=1e-6)


def test_a_running_mean_does_not_overflow_where_a_sum_would(backend, mode):
    function = sgd(2**-14, gradient_accumulation_count=4, **HALF)
    assert function.pipeline_kwargs["gradient_accumulation_dtype"] == tf.float16
    assert_allclose(train(function, [[49152] * 8], mode, dtype=tf.float16, replicas=2).w, -3, rtol=2e-3)


@pytest.mark.representatives(1)
def test_with_clipping_skipping_tokens_and_replicas(backend, mode):
    random = np.random.RandomState(0)
    gradients, tokens = [random.randn(12, 3), random.randn(12, 2)], random.randint(2049, 4000, 12)
    gradients[1][6, 0] = np.inf
    options = {"outputs": ("loss", "weight"), "clip_norm": 0.5, "skip_nonfinite": True, "loss_scale": 2}
    function = sgd(1, gradient_accumulation_count=2, **options, **HALF)
    result = train(function, gradients, mode, dtype=tf.float16, replicas=2, extra=[np.int32(tokens)])
    means = [np.average(np.hstack(gradients)[i : i + 4], 0, tokens[i : i + 4]) for i in (0, 8)]
    right = -sum(mean * min(1, 0.5 / np.linalg.norm(mean)) for mean in means)
    assert_allclose(np.hstack(result.weights), right, atol=2e-3)
    assert result.metrics["skipped_steps"] == 1


@pytest.mark.representatives(1)
def test_every_optimizer_computes_in_float32(factory):
    gradients = [[[2**-13, -(2**14)]] * 4]  # float16 holds these, but not their squares.

    def trained(**options):
        return train(factory(0.1, gradient_accumulation_count=2, **options), gradients, "graph").w

    assert_allclose(trained(**HALF), trained(), rtol=1e-6)


def test_what_the_device_holds_and_exchanges():
    """Two bytes for the accumulator beside the weight's two, and two through the collective."""
    options = {"loss_scale": "auto", "clip_norm": 1, "outputs": ("loss", "weight"), **HALF}
    with stand_in.in_use() as sdk:
        train(
            sgd(1, **options),
            [np.ones((4, 5)), np.ones((4, 3))],
            "graph",
            count=2,
            dtype=tf.float16,
            replicas=2,
            extra=[np.ones(4, "f")],
        )
        ops = list(sdk._functions.all_ops(sdk.log.programs[-1]))
    for kind in "GradientAccumulatorSink", "IpuCrossReplicaMean":
        outputs = [op.outputs[0] for op in ops if op.type == kind]
        assert sum(x.shape.num_elements() * x.dtype.size for x in outputs if x.shape.rank) == 2 * (5 + 3)
    # Before the norm is known, nothing widens a mean itself, which the update would share and so keep alive.
    means = [op.outputs[0] for op in ops if op.type == "IpuCrossReplicaMean" and op.outputs[0].shape.rank]
    assert {user.type for mean in means for user in mean.consumers()} == {"Abs", "StatefulPartitionedCall"}


@pytest.mark.parametrize("style", ["eager", "function"])
@pytest.mark.parametrize(
    ("options", "right"), [({}, -30000), ({"reduction": "sum"}, -90000), ({"outputs": ("loss", "weight")}, -35000)]
)
def test_with_no_pipeline(style, options, right):
    function, weight = sgd(1, gradient_accumulation_count=3, **options, **HALF), tf.Variable(0.0)
    outputs = {"weight": lambda gradient: gradient / 60000} if "outputs" in options else {}
    list(map(Loop(style).build(function, [weight], **outputs), [15000, 30000, 45000]))
    assert_allclose(weight.numpy(), right, rtol=1e-3)
    assert function.get_slot(weight, "micro_batch_mean").dtype == tf.float16


def test_heads_with_no_pipeline():
    function, a, b, loop = (
        sgd(1, gradient_accumulation_count=4, **HALF),
        tf.Variable(0.0),
        tf.Variable(0.0),
        Loop("function"),
    )
    first, second = loop.build(function, [a], idle=[b]), loop.build(function, [b], idle=[a])
    first(4), second(8), second(4), first(12)
    assert_allclose([a, b], [-4, -3], rtol=2e-3)


def test_restoring_inside_a_window(tmp_path):
    first, second = (sgd(1, gradient_accumulation_count=n, loss_scale=s, **HALF) for n, s in ((4, 1024), (2, 8)))
    assert resumed(first, [1, 2, 3], second, [6], tmp_path) == -3


def test_processes_exchange_float16_without_overflow():
    sent = []

    def total(message):
        sent.append(message.dtype)
        return message + message

    tensors = [tf.constant([60000], tf.float16), tf.constant(3.0), tf.constant([2, 4], tf.float16)]
    assert [mean.numpy().tolist() for mean in packed_mean(tensors, total, 2)] == [[60000], 3, [2, 4]]
    assert sent == [tf.float32, tf.float16]


@pytest.mark.representatives(1)
def test_summed_float16_accumulators_need_a_scale_that_keeps_them_in_range(backend):
    def weight(**options):
        function = sgd(2**-10, gradient_accumulation_count=4, **options)
        return train(function, [[30000] * 8], "graph", dtype=tf.float16, gradient_accumulation_dtype=None).w

    with pytest.raises(ConfigError, match="summed in float16"):
        weight()
    assert weight(loss_scale={"mode": "auto", "initial": 0.5}) == pytest.approx(-2 * 30000 / 1024, rel=1e-3)


@pytest.mark.representatives(3)
@pytest.mark.filterwarnings("error::ipu_optim.ConfigWarning")
@pytest.mark.parametrize("method", ["sum", "running_mean"])
def test_the_mean_needs_no_count_in_the_factory(backend, method):
    assert train(sgd(1), [[1, 3]], "graph", count=2, reduction_method=method).w == -2


def test_an_ipu_accumulates_in_two_types_only():
    assert sgd(1, gradient_dtype=tf.float16) == sgd(1, **HALF)
    with pytest.raises(ConfigError, match="gradient_dtype: 'bfloat16'"):
        sgd(1, gradient_dtype="bfloat16")
