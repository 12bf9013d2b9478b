"""Every factory and option under the fallback's imitation of the device's float16."""

import contextlib
import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import ipu_optim
from ipu_optim import IpuWarning, ipu, sgd
from ipu_optim.spec.options import Options
from ipu_optim.targets.fallback import Fallback
from tests import harness, registered
from tests.cpu import conftest, test_factories
from tests.cpu.float16 import Esr, configure

factory, ipu_arithmetic = registered.factory, conftest.ipu_arithmetic
RANDOM = np.random.RandomState(0)
START, GRADIENTS = np.float16(RANDOM.uniform(-1, 1, (2, 64))), np.float16(RANDOM.randn(2, 24, 64))
GRADIENTS[:, :, 0] = START[:, 0] = 0  # These invite a division by zero.
TRAPS = {"inv": True, "div0": True, "oflo": True}


@pytest.fixture
def train(ipu_arithmetic, monkeypatch):
    """`harness.train` on float16 weights, with these switches. It also skips updates as an IPU does."""
    monkeypatch.setattr(Fallback, "skips_by_selection", True)

    def run(function, gradients, switches, **options):
        monkeypatch.setattr(harness, "configure", lambda ipus, **_: configure(ipus, **switches))
        ipu.utils.reset_ipu_seed(1)
        return harness.train(function, gradients, "function", **{"dtype": tf.float16, **options})

    return run


@pytest.mark.representatives(1)
@pytest.mark.parametrize("rounds_the_weight", [False, True])
@pytest.mark.parametrize("size", [1e-4, 1e-5, 1e-6])
def test_master_weights_under_stochastic_rounding(train, size, rounds_the_weight, monkeypatch):
    if rounds_the_weight:  # Graphcore calls its scope experimental, so the copy must be right without it too.
        monkeypatch.setattr(Fallback, "rounding_to_nearest", lambda self: contextlib.nullcontext())
    function = sgd(size, master_weights=True)
    result = train(function, [np.ones((300, 200))], {"esr": Esr.ON}, initial=[np.full(200, 1.5)], repeat_count=300)
    moved = (1.5 - function.get_slot(result.variables[0], "master").numpy()) / (300 * size)
    assert_allclose(moved, 1, atol=0.05)  # float32 itself rounds 1e-6 to 0.95e-6 here.
    assert np.abs(result.w - (1.5 - 300 * size)).max() < 2**-10


def test_master_weights_keep_replicas_together_without_a_shared_seed(train):
    options = {"initial": START, "replicas": 2, "repeat_count": 12}
    train(sgd(0.01, master_weights=True), GRADIENTS, {"esr": Esr.ON}, **options)  # A warning would be an error.
    with pytest.warns(IpuWarning, match="drift apart"):
        train(sgd(0.01), GRADIENTS, {"esr": Esr.ON}, **options)


@pytest.mark.representatives(1)
@pytest.mark.parametrize(("esr", "right"), [(Esr.ON, 1.5 - 300e-5), (Esr.OFF, 1.5)])
def test_small_updates_of_a_pure_float16_weight(train, esr, right, scratch_registry):
    stock = ipu_optim.register("stock")(lambda rate: tf.compat.v1.train.GradientDescentOptimizer(rate))
    for function in sgd(1e-5, master_weights=False), stock(1e-5, master_weights=False):
        result = train(function, [np.ones((300, 1000))], {"esr": esr}, initial=[np.full(1000, 1.5)], repeat_count=300)
        assert_allclose(result.w.mean(), right, atol=2.5e-4)  # Five standard errors.


@pytest.mark.representatives(1)
def test_every_optimizer_follows_float32_with_every_trap_on(train, factory):
    options = {"learning_rate": 0.05, "gradient_accumulation_count": 4, "clip_norm": 2.0, "weight_decay": 0.01}
    split = {"initial": START, "replicas": 2, "repeat_count": 3}
    right = np.array(train(factory(**options), GRADIENTS, {}, dtype=tf.float32, **split).weights)
    function = factory(**options, gradient_dtype="float16", loss_scale="auto")
    result = train(function, GRADIENTS, {"esr": Esr.ON, "stable": True, **TRAPS}, **split)
    assert_allclose(result.weights, right, atol=0.02 * np.abs(right - START).max() + 3 * 2**-11)


@pytest.mark.representatives(1)
@pytest.mark.parametrize(
    ("switches", "has_copy"),
    [
        ({}, True),
        ({"esr": Esr.ON}, False),
        ({"esr": Esr.REPLICA_IDENTICAL_ONLY}, True),  # Without a stable generator, that rounds nothing.
        ({"esr": Esr.REPLICA_IDENTICAL_ONLY, "stable": True}, False),
    ],
)
def test_by_default_small_updates_add_up_by_a_copy_or_by_rounding(train, switches, has_copy):
    function = sgd(1e-5)
    result = train(function, [np.ones((300, 1000))], switches, initial=[np.full(1000, 1.5)], repeat_count=300)
    assert_allclose(result.w.mean(), 1.5 - 300e-5, atol=2.5e-4)
    assert function.get_slot_names() == ["master"] * has_copy


CASES = [test_factories.SCHEDULED, test_factories.SUPPLIED, test_factories.STEPPED]


@pytest.mark.representatives(1)
@pytest.mark.usefixtures("no_compile_check")  # One of the cases keeps its state in bfloat16.
@pytest.mark.parametrize("options", CASES, ids=["scheduled", "supplied", "stepped"])
def test_every_option_gives_what_it_gives_in_float32(train, options):
    assert {field.name for field in dataclasses.fields(Options)} == {"global_step"}.union(*CASES)
    extra = [np.full(24, 0.1, "f"), np.arange(24, dtype="f"), np.full(24, 5, np.int32)]
    split = {"initial": START, "count": 4, "replicas": 2, "repeat_count": 3, "extra": extra}
    switches = {"esr": Esr.ON, "stable": True, "nanoo": True, "div0": True}
    right, ours = (
        train(ipu_optim.adamw(**options, epsilon=0.01), GRADIENTS, switches, dtype=dtype, **split)
        for dtype in (tf.float32, tf.float16)
    )
    assert_allclose(ours.weights, right.weights, atol=0.02 * np.abs(right.weights - START).max() + 3 * 2**-11)
    assert ours.metrics == pytest.approx(right.metrics, rel=1e-2)


def test_a_dynamic_scale_needs_nanoo_and_an_auto_scale_does_not(train):
    def trained(scale, **switches):
        function = sgd(2**-6, loss_scale={"mode": scale, "initial": 2**12, "growth_interval": 1}, master_weights=True)
        return train(function, [[8] * 8], switches, repeat_count=8)

    with pytest.raises(tf.errors.InvalidArgumentError, match="expose_overflow"):
        trained("dynamic")
    seen = trained("dynamic", nanoo=True)
    assert seen.w == -seen.metrics["applied_steps"] / 8 > -1
    assert trained("auto").w == -1
