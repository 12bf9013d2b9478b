"""State in 16 bits follows float32 over 10,000 updates, or is refused."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.linalg import norm
from numpy.testing import assert_allclose

import ipu_optim
from ipu_optim import ConfigWarning, adam, muon
from ipu_optim.step import narrowing
from tests.registered import BUILT_IN

UPDATES = 10_000
_RANDOM, _STEP = np.random.RandomState(0), np.arange(UPDATES)[:, None, None]
_TYPICAL = np.eye(4) + 0.3 * _RANDOM.randn(4, 4) + 0.3 * _RANDOM.randn(UPDATES, 4, 4)
GRADIENTS = {
    "tiny": 1e-6 * _TYPICAL,
    "once": 1e-4 * _TYPICAL * (_STEP == 0),
    "vanishing": 1e-2 * _TYPICAL * 0.998**_STEP,
    "changing": _TYPICAL * np.where(_STEP // 2500 % 2, 1e-3, 1),
    "constant": np.broadcast_to(_TYPICAL[0], _TYPICAL.shape),
}
START = np.float32(_RANDOM.randn(4, 4) / 10)
FOR_FLOAT16 = {
    **{name: {"epsilon": 1e-6} for name in ("adam", "adamw", "nadam", "schedule_free_adamw")},
    "adafactor": {"epsilon": 1e-12, "min_dim_size_to_factor": 2},
    "lamb": {"state_dtype": {"v": "float16"}},
    "lion": None,
}
"""What each optimizer needs to take float16. None: it cannot."""


def moves(function):
    """Return how far a matrix moves under each kind of gradients."""
    weight, optimizer = tf.Variable(START), function.optimizer()

    @tf.function(autograph=False, jit_compile=True)
    def train(gradients):
        def update(step):
            optimizer.apply_gradients([(gradients[step], weight)])
            return [step + 1]

        tf.while_loop(lambda step: step < UPDATES, update, [0])

    found = {}
    for kind, gradients in GRADIENTS.items():
        function.reset()
        weight.assign(START)
        train(tf.constant(gradients, tf.float32))
        found[kind] = weight.numpy() - START
    return found


def assert_follows(factory, state_dtype, share, **options):
    """The error is within a `share` of the distance moved, or a hundredth of one step at this rate."""
    right, ours = moves(factory(1e-3, **options)), moves(factory(1e-3, state_dtype=state_dtype, **options))
    errors = {kind: norm(ours[kind] - right[kind]) / (share * norm(right[kind]) + 1e-5) for kind in right}
    if (factory, state_dtype) == (muon, "float16"):  # It rests once its momentum is below 6e-8, and not 2e-10.
        for kind in "once", "vanishing":
            assert 0.4 < np.vdot(ours[kind], right[kind]) / norm(right[kind]) ** 2 < 1
            del errors[kind]
    assert max(errors.values()) < 1, errors


@pytest.mark.representatives(1)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", BUILT_IN)
def test_every_optimizer(name, dtype):
    options = FOR_FLOAT16.get(name, {}) if dtype == "float16" else {}
    if options is not None:
        assert_follows(ipu_optim.get(name), **{"state_dtype": dtype, **options}, share=0.1)
    if name in FOR_FLOAT16 and dtype == "float16":
        with pytest.warns(ConfigWarning, match=rf"^state_dtype: {name} keeps \w+ in float32, and not in float16"):
            ipu_optim.get(name)(1, state_dtype=dtype).optimizer().apply_gradients([(START, tf.Variable(START))])


def test_a_first_moment_comes_to_rest():
    assert_follows(adam, {"m": "float16"}, 0.05)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rmsprop", {"centered": True, "state_dtype": "bfloat16"}),
        ("rmsprop", {"epsilon_inside_root": False, "state_dtype": "float16"}),
        ("lars", {"rate_in_momentum": False, "state_dtype": "float16"}),
        ("adagrad", {"initial_accumulator_value": 0, "state_dtype": "float16"}),
        ("muon", {"state_dtype": "float16"}),
    ],
)
def test_variants_that_16_bits_cannot_hold(name, options):
    def trained(**options):
        weight, optimizer = tf.Variable([1e-6, 1e-6]), ipu_optim.get(name)(1e-6, **options).optimizer()
        for gradient in [1e-9, 3e-9], [-2e-9, 1e-9]:
            optimizer.apply_gradients([(tf.constant(gradient), weight)])
        return weight.numpy(), [variable.dtype for variable in optimizer.variables() if variable.shape.rank]

    with pytest.warns(ConfigWarning, match=r"keeps .* in float32"):
        ours, dtypes = trained(**options)
    assert tf.float32 in dtypes
    if set(dtypes) == {tf.float32}:
        assert_allclose(ours, trained(**{**options, "state_dtype": "float32"})[0], rtol=1e-6)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
@pytest.mark.parametrize("value", [1.0003, -3e-8, 1e-9])
def test_a_small_change_is_right_on_average(value, dtype):
    dithers, new = narrowing.dither_at(tf.range(2**31 - 5001, 2**31 - 1)), tf.fill([5000], value)
    stored = np.float64(tf.cast(narrowing.narrowed(new, new, dithers, dtype), tf.float32))
    step = float(narrowing.spacing(tf.constant(value), dtype))
    assert_allclose(stored.mean(), np.float32(value), rtol=0, atol=1e-3 * step)
    assert np.ptp(stored) == step
