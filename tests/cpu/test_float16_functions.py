"""float16 in functions that Graphcore's TensorFlow changes, and in ops that have a limit or an identity."""

import numpy as np
import pytest
import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import tally
from tests.cpu.float16 import compute, half, hard_cases, to_half
from tests.cpu.programs import run_pipeline

pytestmark = pytest.mark.usefixtures("ipu_arithmetic")
SPIKE = half(600, *[0] * 99)
SATURATED = np.float16((65504 + 99 * 6**2) / 100)
"""Its variance, if its largest squared deviation saturates. It is 3564 otherwise."""


def test_moments_square_in_float16(mode):
    def program(x):
        return [
            tf.nn.moments(x, [0])[1],
            tf.compat.v1.nn.moments(x, [0], name="mine")[1],
            tf.function(lambda x: tf.cast(tf.nn.moments(x, [0])[1], tf.float32))(x),
            tf.nn.weighted_moments(x, [0], tf.ones_like(x))[1],
            to_half(tf.nn.moments(tf.cast(x, tf.float32), [0])[1]),
        ]

    *plain, weighted, widened = compute(program, SPIKE, mode=mode)
    assert plain == [SATURATED] * 3
    assert weighted == np.float16(65504) * np.float16(1 / 100)  # Its sum is a float16 too.
    assert widened == 3564


def test_float32_moments_in_another_stage_stay_so():
    def stages(_):
        return [
            lambda x: (x, tf.nn.moments(to_half(x), [0])[1]),
            lambda x, first: (first, to_half(tf.nn.moments(x, [0])[1])),
        ]

    found = run_pipeline("graph", stages, np.float32([SPIKE]))  # There an overflow is NaN.
    np.testing.assert_array_equal(np.ravel(found), [np.nan, 3564])


LOSSES = {
    "dense": lambda logits: tf.nn.softmax_cross_entropy_with_logits([[1, 0]], logits),
    "sparse": lambda logits: tf.nn.sparse_softmax_cross_entropy_with_logits([0], logits),
    "sparse, of sequences": lambda logits: tf.nn.sparse_softmax_cross_entropy_with_logits([[0]], logits[None]),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_cross_entropy_flushes_a_gradient_before_the_loss_scale_reaches_it(loss):
    def program(logits):
        def scaled(x):
            return tf.cast(LOSSES[loss](x), tf.float32) * 4096

        with tf.GradientTape(persistent=True) as tape:
            tape.watch(logits)
            losses = scaled(logits), scaled(tf.cast(logits, tf.float32))
        return [[tape.gradient(each, logits)[0, 1], tf.gradients(each, logits)[0][0, 1]] for each in losses]

    narrow, wide = compute(program, half(0, -18)[None])
    assert narrow == [0, 0]
    assert wide == [np.float16(4096 * np.exp(-18))] * 2


def test_the_gradient_of_a_variance_is_rounded_in_between():
    def program(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.nn.moments(x, [0])[1] * 2.0**-20
        return tape.gradient(loss, x), tf.gradients(loss, x)[0]

    # 2**-20 / 100 is below float16's range. With float32 in between, the largest would be 1.1e-5.
    assert not np.any(compute(program, SPIKE))


def with_limits(x):
    """Segment 1 is empty, as are the axes that are reduced."""
    ids, empty, image = [0, 0, 2, 2], x[:0], tf.reshape(x, [1, 2, 2, 1])
    unsorted = ("max", "min", "sum", "prod", "mean")
    results = {name: getattr(tf.math, f"unsorted_segment_{name}")(x, ids, 3) for name in unsorted}
    results.update((f"reduce_{name}", getattr(tf, f"reduce_{name}")(empty)) for name in ("max", "min", "sum", "prod"))
    results.update((op.__name__, op(x, exclusive=True)) for op in (tf.cumsum, tf.math.cumprod))
    results["pool"] = tf.nn.max_pool2d(image, 2, 1, "SAME")
    results["masked"] = results["max"] * half(1, 0, 1)
    return results


@pytest.mark.parametrize(
    ("arithmetic", "switches"), [("cpu", {}), ("ipu", {}), ("ipu", {"nanoo": True, "oflo": True})], ids=str
)
def test_ops_with_a_limit_or_an_identity_give_what_tensorflow_gives(arithmetic, switches, monkeypatch):
    monkeypatch.setenv("IPU_OPTIM_ARITHMETIC", arithmetic)
    inputs = half(1, 2, -3, 4), half(-np.inf, -np.inf, -np.inf, -np.inf), half(np.inf, np.inf, np.inf, np.inf)
    for x, found in zip(inputs, compute(lambda *xs: list(map(with_limits, xs)), *inputs, **switches)):
        for name, expected in with_limits(tf.constant(x)).items():
            if name not in ("mean", "cumprod") or np.isfinite(x[0]):  # These do not keep an infinite operand.
                np.testing.assert_array_equal(found[name], expected, err_msg=f"{name} of {x}")


@pytest.mark.parametrize("nanoo", [False, True])
@pytest.mark.parametrize("size", [1000, 30000, None])
def test_each_way_of_rounding_to_nearest_gives_numpys_numbers(size, nanoo, monkeypatch):
    """The way depends on the size, on TensorFlow's version, and on whether values are counted."""
    special = np.float32([65520, -3e38, np.inf, -np.inf, np.nan, 65519.99])
    values = np.concatenate([special, np.random.RandomState(0).permutation(hard_cases())])[:size]
    beyond = np.nan if nanoo else 65504
    expected = np.concatenate([[beyond, -beyond], values[2:].astype(np.float16)])
    with np.errstate(all="ignore"):
        inverse = np.float32(1) / np.float32(expected)
        inverse = np.where(np.abs(inverse) >= 65520, np.sign(inverse) * beyond, np.float16(inverse))
    inverse[expected == 0] = np.nan

    def program(x):
        return tf.cast(tf.identity(to_half(x)), tf.float32), tf.math.reciprocal(to_half(x))

    with tally.collecting():
        counted = compute(program, values, nanoo=nanoo)
    monkeypatch.setattr(_compat, "casts_float16_slowly", lambda: nanoo != (size is None))
    for found in counted, compute(program, values, nanoo=nanoo):
        np.testing.assert_array_equal(found, [expected, inverse])
