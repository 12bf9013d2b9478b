"""Graphcore's TensorFlow 2 applications, against their formulas written out in plain Python."""

import math

import numpy as np
import pytest

from tests.config.samples import BERT_TF2, CNNS_TF2
from tests.config.test_dialects import changed
from tests.harness import train

EPOCH = 100
CURVES = {
    "const": ("{initial_learning_rate: 0.002}", lambda s: 1),
    "cosine": (
        "{initial_learning_rate: 0.002, epochs_to_total_decay: 7.255}",
        lambda s: (1 + math.cos(math.pi * min(s, 725) / 725)) / 2,
    ),
    "polynomial": (
        "{initial_learning_rate: 0.002, epochs_to_total_decay: 8, end_learning_rate_ratio: 0.1, power: 2}",
        lambda s: 0.1 + 0.9 * (1 - min(s, 800) / 800) ** 2,
    ),
    "stepped": ("{boundaries: [1, 4.5], values: [3, 2, 1]}", lambda s: 3 - (s > 100) - (s > 450)),
}


@pytest.mark.parametrize("staircase", [False, True])
@pytest.mark.parametrize("epochs", [0, 2, 2.5])
@pytest.mark.parametrize("warmup_mode", ["shift", "mask"])
@pytest.mark.parametrize("kind", CURVES)
def test_the_cnns_rate_at_every_step(kind, warmup_mode, epochs, staircase):
    (params, curve), ramp = CURVES[kind], int(epochs * EPOCH)
    warmup = f"lr-warmup-params={{warmup_mode: {warmup_mode}, warmup_epochs: {epochs}}}"
    settings = f"lr-schedule={kind}", f"lr-schedule-params={params}", warmup, f"lr-staircase={staircase}"
    function = changed(CNNS_TF2, *settings).function

    def expected(step):
        step = step // EPOCH * EPOCH if staircase else step
        return curve(max(step - ramp, 0) if warmup_mode == "shift" else step) * min((step + 1) / (ramp + 1), 1)

    steps = range(10 * EPOCH)
    np.testing.assert_allclose([*map(function.learning_rate_at, steps)], [*map(expected, steps)], atol=1e-12)


def after_two_updates(*settings):
    """Train a kernel and a bias from 2, at a rate of 0.5 and with a mean gradient of 3."""
    constant = "lr-schedule=const", "lr-schedule-params={initial_learning_rate: 0.125}", "lr-warmup-params=null"
    loaded = changed(CNNS_TF2, "micro-batch-size=1", "global-batch-size=4", *constant, *settings)
    assert not loaded.warnings
    gradients = [[1.0, 2.0, 4.0, 5.0] * 2] * 2
    return train(loaded.function, gradients, "graph", replicas=2, initial=[2, 2], names=["kernel", "bias"]).weights


def test_the_cnns_sgd_has_two_kinds_of_decay():
    weight, velocity = 2, 0
    for _ in range(2):
        velocity = 0.5 * velocity + 0.5 * (3 + 0.1 * weight)
        weight -= 0.5 * 0.2 * weight + velocity
    assert after_two_updates("l2-regularization=0.1", "weight-decay=0.2") == pytest.approx([weight] * 2, rel=1e-5)


def test_the_cnns_lars_comes_after_l2():
    weights, velocities = np.array([2.0, 2.0]), 0
    for _ in range(2):
        (kernel, _), (g, of_bias) = weights, 3 + 0.1 * weights
        adapted = 0.25 * kernel / (g + 0.2 * kernel + 1e-7) * (g + 0.2 * kernel)
        velocities = 0.5 * velocities + 0.5 * np.array([adapted, of_bias])
        weights = weights - velocities
    params = "optimizer-params={momentum: 0.5, weight_decay: 0.2, eeta: 0.25, epsilon: 0}"
    assert after_two_updates("optimizer=lars", params, "l2-regularization=0.1") == pytest.approx(weights, rel=1e-5)


def test_the_cnns_rmsprop_decays_by_the_batch():
    params = "optimizer-params={momentum: 0, base_decay_exponent: -4, epsilon: 0.5}"
    expected = 2 - sum(0.5 * 3 / (math.sqrt(share * 9) + 0.5) for share in (0.25, 1 - 0.75**2))
    assert after_two_updates("optimizer=rmsprop", params) == pytest.approx([expected] * 2, rel=1e-5)


def test_the_cnns_automatic_scale():
    settings = "auto-loss-scaling=true", "loss-scaling=null", "optimizer-params={momentum: 0}"
    assert changed(CNNS_TF2, *settings).to_config()["loss_scale"] == "auto"
    assert after_two_updates(*settings) == pytest.approx([-1, -1])


def test_the_cnns_lengths():
    assert changed(CNNS_TF2, "weight-updates-per-epoch=7").to_config()["total_steps"] == 70
    assert changed(CNNS_TF2, num_examples=1700).to_config()["total_steps"] == 30
    assert changed(CNNS_TF2, total_steps=5000).function.learning_rate_at(500 + 2250) == pytest.approx(0.5)


def test_berts_lengths():
    def total(*settings, **arguments):
        return changed(BERT_TF2, *settings, **arguments).to_config()["total_steps"]

    assert total("total_num_train_samples=null", "max_seq_length=384") == 34239360 // 16
    assert total("global_batches_per_log=300") == 900
    batch = "global_batch={replicas: 4, micro_batch_size: 4, grad_acc_steps_per_replica: 20}"
    assert total("total_num_train_samples=null", "num_epochs=3", batch, num_examples=88524) == 827
    assert total(total_steps=40) == 40
