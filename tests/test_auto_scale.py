"""`loss_scale="auto"`. Unless a test says otherwise: SGD, with weights from 0."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import ipu_optim
from ipu_optim import ConfigError, sgd
from ipu_optim.config.loading import load
from tests.cpu import conftest
from tests.harness import train
from tests.sdk import stand_in
from tests.test_sharing import Loop

ipu_arithmetic = conftest.ipu_arithmetic


def scales(function, gradients):
    """Return the scale after each update."""
    weight, found = tf.Variable(0.0), []
    update = Loop("function").build(function, [weight])
    for gradient in gradients:
        update(gradient)
        found.append(function.metrics["loss_scale"].numpy())
    return found


def test_it_rises_at_once_and_then_stays_below_the_edge():
    found = scales(sgd(1, loss_scale="auto"), [100] * 40)
    assert found[:8] == [2, 4, 8, 16, 32, 64, 128, 64]  # 100 * 128 is above 8192.
    assert set(found[8:]) == {64, 128} and found[17:].count(128) == 2


def test_it_keeps_to_its_bounds():
    assert scales(sgd(1, loss_scale="auto"), [1e-9] * 17 + [1e9] * 17)[16::17] == [2**15, 1]


def test_an_overflow_is_skipped_and_holds_the_scale_down():
    function = sgd(1, loss_scale={"mode": "auto", "initial": 64, "overflow_wait": 20})
    found = scales(function, [np.inf, *[1] * 28])
    assert (found, function.metrics["skipped_steps"].numpy()) == ([32] * 28 + [64], 1)


def test_a_few_large_elements_are_allowed():
    gradients = np.ones((1, 1000))
    gradients[0, :2] = 1e4

    def scale(share):
        return train(sgd(1, loss_scale={"mode": "auto", "initial": 4, "share": share}), [gradients], "graph").metrics[
            "loss_scale"
        ]

    assert (scale(0.001), scale(0.003)) == (2, 8)


@pytest.mark.representatives(1)
@pytest.mark.parametrize(("count", "replicas", "dtype"), [(4, 1, "float32"), (1, 4, "float32"), (2, 2, "float16")])
def test_any_split_steers_alike_and_clipping_hides_nothing(count, replicas, dtype, mode):
    function = sgd(1, loss_scale="auto", gradient_accumulation_count=count, clip_norm=0.5, gradient_dtype=dtype)
    result = train(function, [[500, 1000, 1500, 1000] * 5], mode, replicas=replicas, expose_overflow=False)
    assert_allclose([result.w, result.metrics["gradient_norm"]], [-2.5, 1000], rtol=1e-3)
    assert result.metrics["loss_scale"] == 2  # The sum is 4000, so 1, 2, 4, 2, 4, 2.


@pytest.mark.representatives(1)
@pytest.mark.parametrize("skips", [None, False])
def test_on_a_device_that_saturates(skips, mode):
    """The replicas' own gradients would steer them apart. The small gradient is lost in float16 at a scale of 1."""
    function = sgd(2**-7, loss_scale="auto", gradient_dtype="float16", master_weights=True, skip_nonfinite=skips)
    with stand_in.in_use() as sdk:
        gradients = [[0, 8] * 20, [2**-26] * 40]
        result = train(function, gradients, mode, dtype=tf.float16, replicas=2, expose_overflow=False, repeat_count=20)
        assert not sdk.log.replicas_diverged
    assert (result.w, result.metrics["skipped_steps"]) == (-20 * 4 * 2**-7, 0)
    assert result.metrics["loss_scale"] in (2**10, 2**11)
    if mode == "function":
        assert -function.get_slot(result.variables[1], "master").numpy() / 2**-33 in (17, 18)  # Of 20 updates.


@pytest.mark.representatives(1)
@pytest.mark.parametrize(("count", "replicas"), [(16, 1), (1, 16)])
def test_one_large_micro_batch_among_many_does_not_saturate(count, replicas, ipu_arithmetic):
    function = sgd(2**-6, loss_scale="auto", gradient_accumulation_count=count)
    options = {"dtype": tf.float16, "replicas": replicas, "expose_overflow": False, "repeat_count": 30}
    assert train(function, [([64] + [0] * 15) * 30], "graph", **options).w == -30 * 4 / 64


@pytest.mark.representatives(1)
@pytest.mark.parametrize("mode_of_scale", ["auto", "dynamic"])
def test_it_falls_below_1_to_undo_a_token_count(mode_of_scale):
    function = sgd(2**-5, outputs=("loss", "weight"), loss_scale={"mode": mode_of_scale, "initial": 1})
    history = train(function, [[32] * 5], "graph", dtype=tf.float16, extra=[np.full(5, 4096, "f")]).history
    assert np.diff(np.ravel(history)).tolist() == [0, -1, -1, -1]


def test_it_is_saved(tmp_path):
    first, second, gradients = sgd(1, loss_scale="auto"), sgd(1, loss_scale="auto"), [100] * 20
    scales(first, gradients)
    tf.train.Checkpoint(optimizer=second).read(tf.train.Checkpoint(optimizer=first).write(str(tmp_path / "state")))
    assert scales(second, gradients) == scales(first, gradients) != scales(sgd(1, loss_scale="auto"), gradients)


def test_in_configs():
    function = sgd(1, loss_scale="Auto")
    assert ipu_optim.from_config(function.to_config()) == function != sgd(1, loss_scale="dynamic")
    config = {"optimizer": "sgd", "learning_rate": 1, "loss_scale": "auto"}
    assert load(config).to_config() == config
    assert load(config, ["loss_scale.initial=4"]).function == sgd(1, loss_scale={"mode": "auto", "initial": 4})
    with pytest.raises(ConfigError, match=r"loss_scale\.mode: 'outo'.*Did you mean 'auto'"):
        sgd(1, loss_scale={"mode": "outo"})


def test_an_edge_above_float16s_range_still_sees_saturation():
    function = sgd(0, gradient_dtype="float16", loss_scale={"mode": "auto", "initial": 64, "edge": 2**20})
    weight = tf.Variable(0, dtype=tf.float16)
    function.optimizer().minimize(lambda: tf.cast(weight, tf.float32) * (65504 / 64))
    assert function.metrics["loss_scale"].numpy() == 32
