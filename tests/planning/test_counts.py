"""Parameters, FLOPs and bytes, against arithmetic done by hand."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import ConfigError, ipu, plan
from ipu_optim._compat.keras import keras
from ipu_optim.planning import timeline
from tests.harness import configure
from tests.planning.programs import BATCH, SIZES, WIDTHS, column, piped, three_layers
from tests.registered import OwnMomentum, factory  # noqa: F401

Schedule = ipu.pipelining_ops.PipelineSchedule


def test_each_stage(mode):
    made = plan(three_layers(mode=mode))
    assert column(made, "ipu") == [0, 1, 2]
    assert column(made, "parameters") == SIZES
    assert column(made, "forward_flops") == [2 * BATCH * size for size in SIZES]
    assert column(made, "backward_flops") == [times * 2 * BATCH * size for times, size in zip((1, 2, 2), SIZES)]
    assert column(made, "weight_bytes") == column(made, "accumulator_bytes") == [4 * size for size in SIZES]
    assert column(made, "state_bytes") == column(made, "on_chip_bytes") == [8 * size for size in SIZES]
    assert column(made, "output_bytes") == [4 * BATCH * WIDTHS[1], 4 * BATCH * WIDTHS[2], 0]
    # A stage's backward pass needs its input and its tanh.
    assert column(made, "stash_bytes") == [4 * 4 * BATCH * (8 + 64), 2 * 4 * BATCH * (64 + 32), 0]
    assert column(made, "stash_bytes_with_recomputation") == [4 * 4 * BATCH * 8, 2 * 4 * BATCH * 64, 0]
    assert made.balance == pytest.approx((2 * 512 + 3 * 2048 + 3 * 64) / 3 / (3 * 2048))
    assert made.problems == []


@pytest.mark.parametrize(
    ("schedule", "depths", "ramp"),
    [("Grouped", [4, 2, 0], 12 / 16), ("Interleaved", [2, 1, 0], 12 / 14), ("Sequential", [0, 0, 0], 1 / 3)],
)
def test_schedules(schedule, depths, ramp):
    made = plan(three_layers(pipeline_schedule=Schedule[schedule]))
    assert (column(made, "stash_depth"), made.ramp) == (depths, ramp)
    assert made.utilisation_bound <= made.balance


@pytest.mark.parametrize(
    ("schedule", "training", "expected"),
    [
        ("Grouped", True, 12 / 14),
        ("Interleaved", True, 12 / 14),
        ("Grouped", False, 12 / 14),
        ("Sequential", True, 1 / 3),
    ],
)
def test_the_time_of_equal_stages(schedule, training, expected):
    stages = [SimpleNamespace(ipu=ipu, forward_flops=5, backward_flops=5) for ipu in range(3)]
    assert timeline.utilisation(timeline.of(stages, schedule, training, 12)) == pytest.approx(expected)


def test_inference_and_stages_that_share_an_ipu():
    made = plan(three_layers(optimizer=None, device_mapping=[0, 1, 0], count=6))
    assert {*column(made, "backward_flops"), *column(made, "state_bytes"), *column(made, "stash_depth")} == {0}
    assert [each.parameters for each in made.ipus] == [SIZES[0] + SIZES[2], SIZES[1]]
    assert made.ramp == 6 / 8


@pytest.mark.parametrize(
    ("options", "per_parameter"),
    [
        ({}, 2 + 2),
        ({"gradient_accumulation_dtype": tf.float32}, 2 + 4),
        ({"offload_weight_update_variables": False}, 2 + 2 + 12),
        ({"offload_gradient_accumulation_buffers": True}, 2),
    ],
)
def test_what_stays_on_chip(options, per_parameter):
    limit = SIZES[1] * 4
    made = plan(three_layers("float16", reduction_method="running_mean", **options), ipu_memory=limit)
    assert column(made, "on_chip_bytes") == [per_parameter * size for size in SIZES]
    assert made.ipus[1].cannot_fit == (per_parameter > 4)


@pytest.mark.representatives(4)
def test_the_state_is_what_each_optimizer_creates(factory):  # noqa: F811
    functions = []
    made = plan(three_layers(optimizer=lambda rate: functions.append(factory(rate)) or functions[0]))
    created = sum(v.shape.num_elements() * v.dtype.size for v in functions[0].variables() if v.shape.rank)
    assert sum(column(made, "state_bytes")) == created


@pytest.mark.parametrize(("make", "slots"), [(tf.compat.v1.train.AdamOptimizer, 2), (OwnMomentum, 1)])
def test_a_hand_written_optimizer_function(make, slots):
    def by_hand(rate):
        optimizer = ipu.optimizers.CrossReplicaOptimizer(make(rate))
        return lambda loss: ipu.pipelining_ops.OptimizerFunctionOutput(optimizer, loss * 128)

    made = plan(three_layers(optimizer=by_hand, mode="graph"))
    assert column(made, "state_bytes") == [4 * slots * size for size in SIZES]
    assert made.stages[0].backward_flops == made.stages[0].forward_flops


def looped(x, w):
    return tf.while_loop(lambda i, x: i < 10, lambda i, x: (i + 2, x @ w), [0, x])[1]


PRODUCT = 2 * 4 * 6 * 6


@pytest.mark.representatives(6)
@pytest.mark.parametrize(
    ("body", "shape", "weight", "expected"),
    [
        (looped, (4, 6), (6, 6), 5 * PRODUCT),
        (lambda x, w: ipu.loops.repeat(3, lambda x: looped(x, w), [x]), (4, 6), (6, 6), 15 * PRODUCT),
        (lambda x, w: ipu.outlined_function(lambda x: x @ w)(x), (4, 6), (6, 6), PRODUCT),
        (lambda x, w: tf.function(lambda x: x @ w @ w)(x), (4, 6), (6, 6), 2 * PRODUCT),
        (lambda x, w: tf.cond(x[0, 0] > 0, lambda: x, lambda: x @ w), (4, 6), (6, 6), PRODUCT),
        (lambda x, w: tf.einsum("...td,dhk->...htk", x, w), (2, 5, 6), (6, 3, 4), 2 * 2 * 5 * 6 * 3 * 4),
        (lambda x, w: tf.matmul(x, w, adjoint_a=True), (3, 5, 2), (3, 5, 7), 2 * 3 * 2 * 5 * 7),
        (lambda x, w: tf.nn.conv2d(x, w, 2, "SAME"), (1, 8, 8, 3), (3, 3, 3, 5), 2 * 16 * 5 * 27),
        (lambda x, w: tf.nn.depthwise_conv2d(x, w, [1] * 4, "VALID"), (1, 8, 8, 3), (3, 3, 3, 2), 2 * 36 * 6 * 9),
        (lambda x, w: tf.nn.conv2d_transpose(x, w, [1, 8, 8, 5], 2), (1, 4, 4, 3), (3, 3, 5, 3), 2 * 16 * 3 * 45),
        (lambda x, w: tf.nn.conv3d(x, w, [1] * 5, "SAME"), (1, 2, 2, 2, 3), (1, 2, 2, 3, 5), 2 * 8 * 5 * 12),
    ],
    ids=[
        "loop",
        "nested",
        "outlined",
        "function",
        "branch",
        "einsum",
        "batch",
        "conv",
        "depthwise",
        "transposed",
        "conv3d",
    ],
)
def test_flops(body, shape, weight, expected):
    def stages():
        scale, w = tf.Variable(1.0), tf.Variable(tf.ones(weight))
        return [lambda x: scale * x, lambda x: tf.reduce_sum(body(x, w))]

    made = plan(piped(stages, np.ones(shape, "f"), ipu_optim.sgd(1)))
    assert (made.stages[1].forward_flops, made.stages[1].backward_flops) == (expected, 2 * expected)


def test_a_recurrent_layer():
    def stages():
        layer = keras.layers.SimpleRNN(5)
        return [lambda x: layer(x), tf.reduce_mean]

    made = plan(piped(stages, np.ones((2, 7, 3), "f"), ipu_optim.sgd(1)))
    assert made.stages[0].forward_flops == 7 * 2 * 2 * (3 + 5) * 5
    assert "kept inside loops" in made.problems[0]


def test_what_is_not_known_or_not_allowed_is_said():
    def stages():
        w = tf.Variable(tf.ones((6, 6)))
        return [lambda x: tf.while_loop(lambda x: x[0, 0] < 9, lambda x: [x @ w], [x])[0], lambda x: x @ w]

    made = plan(piped(stages, np.ones((4, 6), "f"), count=3))
    assert made.stages[0].forward_flops == PRODUCT
    for problem, part in zip(made.problems, ["lives on one IPU", "Use 4", "has no fixed length"]):
        assert part in problem
    assert len(made.problems) == 3


def test_resnet_50_has_the_published_size():
    """He et al. (2015), "Deep Residual Learning for Image Recognition", table 1: 3.8e9 multiply-adds."""

    def stages():
        network = keras.applications.ResNet50(weights=None)
        return [lambda x: network(x, training=False), tf.identity]

    stage = plan(piped(stages, np.zeros((1, 224, 224, 3), "f"))).stages[0]
    assert 3.8e9 <= stage.forward_flops / 2 < 3.9e9
    assert stage.parameters == 25_583_592


def test_advice_gives_the_savings_that_the_options_then_make():
    options = {"offload_weight_update_variables": False, "gradient_accumulation_dtype": tf.float32, "count": 6}
    before = plan(three_layers("float16", **options))
    assert [line.split("saves ")[-1] for line in before.advice[:4]] == [
        "4.1 kB on IPU 1.",
        "up to 8.19 kB on IPU 1.",
        "8.19 kB on IPU 1.",
        "24.6 kB on IPU 1.",
    ]
    smaller = functools.partial(
        ipu_optim.adam, state_dtype="float16", epsilon=1e-6, gradient_dtype="float16", master_weights=False
    )
    options.update(gradient_accumulation_dtype=tf.float16, reduction_method="running_mean", count=36)
    after = plan(three_layers("float16", smaller, **options))
    assert before.ipus[1].on_chip_bytes - after.ipus[1].on_chip_bytes == 4096 + 8192 + 8192
    assert "stash of IPU 0 from 2.3 kB to 256 B, and adds 50%" in before.advice[4]
    assert "A count of 36 in place of 6 lifts the ramp from 60% to 90%" in before.advice[5]
    assert not any("float16" in line or "count" in line for line in after.advice)


def test_the_program_is_stopped_and_nothing_is_left_behind():
    def guarded():
        try:
            three_layers()()
        except Exception:
            pytest.fail("The program's own handler saw the stop.")
        pytest.fail("The program went on.")

    assert len(plan(guarded).stages) == 3
    function = ipu_optim.sgd(0.1)
    three_layers(optimizer=lambda _: function)()
    assert function.metrics["applied_steps"].numpy() == 1


def test_no_pipeline_and_an_early_failure():
    with pytest.raises(ConfigError, match="ended without a pipeline"):
        plan(lambda: configure(1))
    with pytest.raises(ZeroDivisionError):
        plan(lambda: 1 / 0)


@pytest.mark.parametrize(
    ("layer", "extra"),
    [
        (lambda x: ipu.rand_ops.dropout(x), 0),
        (lambda x: tf.nn.dropout(x, 0.5), 4 * 6),
        (lambda x: ipu.pipelining_ops.recomputation_checkpoint(2 * x), 4 * 6),
    ],
    ids=["the IPU's dropout", "stock dropout", "checkpoint"],
)
def test_what_waits_even_with_recomputation(layer, extra):
    def stages():
        w = tf.Variable(tf.ones((2, 6)))
        return [lambda x: layer(x @ w), tf.reduce_sum]

    stage = plan(piped(stages, np.ones((1, 2), "f"), ipu_optim.sgd(1))).stages[0]
    assert stage.stash_bytes_with_recomputation == 2 * (4 * 2 + extra)


WHOLE = [4 * size for size in SIZES]
"""The bytes of each stage's weight, and so of its accumulator and of each of Adam's two slots: 2048, 8192 and 256."""
SERIALIZED = {"batch_serialization_iterations": 2}


@pytest.mark.parametrize(
    ("settings", "options", "copies"),
    [
        ({"device_connection.type": ipu.config.DeviceConnectionType.ON_DEMAND.value}, {}, [4, 4, 4]),
        ({"device_connection.type": ipu.config.DeviceConnectionType.ON_DEMAND.value}, SERIALIZED, [4, 4, 4]),
        ({"optimizations.minimum_remote_tensor_size": 2049}, {}, [4, 2, 4]),
        (
            {"optimizations.minimum_remote_tensor_size": 2048},
            {"offload_gradient_accumulation_buffers": True},
            [1, 1, 4],
        ),
        ({"optimizations.minimum_remote_tensor_size": 2048}, {"replicated_optimizer_state_sharding": True}, [4, 2, 4]),
        ({}, SERIALIZED, [0, 0, 1]),  # On 8 replicas, a sharded weight needs 1024 bytes.
        ({}, {**SERIALIZED, "replicated_weight_sharding": False}, [1, 1, 1]),
    ],
)
def test_offloading_follows_the_configuration(monkeypatch, settings, options, copies):
    def configure(_):
        config = ipu.config.IPUConfig()
        config.from_dict({"auto_select_ipus": 8, **settings})
        config.configure_ipu_system()

    monkeypatch.setattr("tests.harness.configure", configure)
    made = plan(three_layers(**options))
    assert column(made, "on_chip_bytes") == [count * size for count, size in zip(copies, WHOLE)]
    assert any("enable_remote_buffers" in line for line in made.advice) == ("device_connection.type" in settings)
