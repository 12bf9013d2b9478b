"""Options that change over a run, the kinds of decay, and `skip_norm`."""

from typing import Union

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import ipu_optim
from ipu_optim import ConfigError, UpdateRule, adam, adamw, registry, sgd, sgdm
from tests import registered
from tests.harness import train
from tests.test_groups import GRADIENTS, INITIAL, steps, weights

factory = registered.factory
VALUES = [0.9, 0.5, 0.7]


def listed(values):
    return {"schedule": "stepwise", "boundaries": list(range(len(values) - 1)), "values": list(values)}


@pytest.mark.parametrize("kind", ["schedule", "function", "variable"])
def test_each_kind_of_source_is_read_at_each_update(kind):
    variable = tf.Variable(0.0)
    source = {"schedule": listed(VALUES), "function": lambda step: tf.gather(VALUES, step), "variable": variable}[kind]
    options = dict.fromkeys(["momentum", "weight_decay", "clip_norm", "loss_scale"], source)
    function, (weight, *_) = sgdm(0.1, **options), weights()
    right, velocity = INITIAL[0], 0
    for value, g in zip(VALUES, GRADIENTS[0]):
        variable.assign(value)
        function.optimizer().minimize(lambda g=g: tf.reduce_sum(weight * g), var_list=[weight])
        velocity = value * velocity + g * min(1, value / np.linalg.norm(g)) + value * right
        right = right - 0.1 * velocity
        assert_allclose(weight, right, rtol=1e-5)
        assert_allclose(function.metrics["loss_scale"], value)


@pytest.mark.representatives(5)
def test_a_schedule_that_stands_still_is_its_number(factory):
    own = [o.name for o in registry.own_options(factory.__name__) if o.name in ("momentum", "beta1") and o.parser]
    numbers = {"weight_decay": 0.1, **dict.fromkeys(own, 0.95)}
    still = {key: listed([value, value]) for key, value in numbers.items()}
    assert_allclose(*(steps(factory(0.1, **each), weights()[:1], range(3)) for each in (still, numbers)), atol=1e-5)


@pytest.mark.parametrize("name", ["adam", "adamw", "lamb"])
def test_the_correction_for_a_changing_beta1_is_exact(name):
    """With a constant gradient, a corrected mean is that gradient whatever the betas were."""
    gradients = np.ones((1, 3, 2, 2))
    ours, fixed = (ipu_optim.get(name)(0.1, beta1=beta1) for beta1 in (listed(VALUES), 0.0))
    assert_allclose(*(steps(each, weights()[:1], range(3), gradients) for each in (ours, fixed)), atol=1e-5)


@pytest.mark.parametrize("order", [1, -1])
def test_beta1_may_begin_or_cease_to_change_at_a_restore(tmp_path, order):
    first, second = (adam(0.1, beta1=beta1) for beta1 in [0.9, listed([0.9, 0.9])][::order])
    variables = weights()
    steps(first, variables, range(2))
    path = tf.train.Checkpoint(optimizer=first, weights=variables).write(str(tmp_path / "state"))
    right = steps(first, variables, range(2, 4))
    tf.train.Checkpoint(optimizer=second, weights=variables).read(path)
    assert_allclose(steps(second, variables, range(2, 4)), right, atol=1e-6)


def test_a_scheduled_scale_reaches_the_gradients_and_changes_between_windows(mode):
    """The gradient vanishes in float16 at the first scale, and not at the second."""
    function = sgd(2.0**26, loss_scale=listed([1, 1024]), gradient_accumulation_count=2)
    result = train(function, [np.full(4, 2.0**-26)], mode, dtype=tf.float16)
    assert_array_equal(result.history, [[0], [-1]])


def test_a_scale_that_is_assigned_within_a_window_does_no_harm():
    scale, weight = tf.Variable(1.0), tf.Variable(0.0)
    optimizer = sgd(1, loss_scale=scale, gradient_accumulation_count=2).optimizer()
    for value, gradient in (4, 1.0), (1024, 3.0):
        scale.assign(value)
        optimizer.minimize(lambda gradient=gradient: weight * gradient, var_list=[weight])
    assert weight.numpy() == -2


@pytest.mark.representatives(5)
@pytest.mark.parametrize(("options", "share"), [({"decoupled_decay": True}, 0.02), ({"decay_with_rate": False}, 0.2)])
def test_any_algorithm_can_have_decoupled_decay(factory, options, share):
    both = ({**options, "weight_decay": 0.2}, {})
    decayed, plain = (steps(factory(0.1, exclude_from_weight_decay="w1", **each), weights()[:2], [0]) for each in both)
    assert_allclose(decayed[1], plain[1], atol=1e-6)
    if factory.__name__ != "ftrl":  # It computes each weight anew from its sums.
        assert_allclose(decayed[0], plain[0] - share * INITIAL[0], atol=1e-6)


def test_decay_without_the_rate_is_that_of_tensorflow_addons():
    function = adamw(listed(VALUES), weight_decay=0.01, decay_with_rate=False, epsilon=1e-6)
    rate, theirs = tf.Variable(0.0), weights()[0]
    stock = tf.compat.v1.train.AdamOptimizer(lambda: rate, epsilon=1e-6)
    for value, gradient in zip(VALUES, GRADIENTS[0]):
        rate.assign(value)
        theirs.assign_sub(0.01 * theirs)
        stock.apply_gradients([(tf.constant(gradient), theirs)])
    assert_allclose(steps(function, weights()[:1], range(3))[0], theirs, atol=1e-5)


def test_l2_regularization_is_on_every_weight_and_besides_the_decay():
    function = sgd(0.5, l2_regularization=0.1, weight_decay=0.2, decay_with_rate=False, exclude_from_weight_decay="w0")
    right = INITIAL * np.reshape([0.95, 0.75, 0.75], (3, 1, 1)) - 0.5 * GRADIENTS[:, 0]
    assert_allclose(steps(function, weights(), [0]), right, atol=1e-6)


def test_a_spike_is_skipped_and_leaves_the_scale_alone(skipping, mode):
    scale = {"initial": 8, "growth_interval": 2}
    function = sgdm(1, momentum=0.5, skip_norm=5, clip_norm=4, loss_scale=scale, gradient_accumulation_count=2)
    result = train(function, [[0, 2, 4, 4, 9, 9], [0, 0, 4, 4, 0, 0]], mode)
    assert_array_equal(result.weights, [-1, 0])
    names = "applied_steps", "skipped_steps", "consecutive_skipped_steps", "loss_scale", "gradient_norm"
    assert [result.metrics[name] for name in names] == [1, 2, 2, 8, 9]


@pytest.mark.parametrize(("scale", "after"), [(8, 8), ({"initial": 8}, 4)])
def test_an_overflow_is_above_skip_norm_and_still_lowers_a_dynamic_scale(scale, after):
    result = train(sgd(1, skip_norm=5, loss_scale=scale), [[np.inf, np.nan if scale == 8 else 6, 5]], "function")
    assert (result.w, result.metrics["skipped_steps"], result.metrics["loss_scale"]) == (-5, 2, after)


@pytest.mark.parametrize("key", ["momentum", "weight_decay", "clip_norm"])
def test_an_option_that_is_not_a_number_skips_the_update(key):
    function = sgdm(1, skip_nonfinite=True, **{key: lambda step: np.nan})
    assert_array_equal(steps(function, weights(), [0]), INITIAL)


def test_a_function_may_give_infinity_for_no_limit():
    function = sgd(1, clip_norm=lambda step: np.inf, skip_norm=lambda step: np.inf, skip_nonfinite=True)
    assert_allclose(steps(function, weights(), [0]), INITIAL - GRADIENTS[:, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta1": listed([0.9, 1.0])}, "beta1: .* it is 1 at step 1: .*give it a maximum"),
        ({"clip_norm": {"schedule": "cosine", "initial": 1, "decay_steps": 10}}, "it is 0 at step 10: .*a minimum"),
        ({"loss_scale": listed([8, 0])}, "loss_scale: .* it is 0 at step 1"),
        ({"weight_decay": {"schedule": "cosine", "initial": 1}}, "weight_decay.decay_steps is missing"),
        ({"weight_decay": {"initial": 1}}, "weight_decay.schedule is missing"),
        ({"beta2": listed(VALUES)}, "beta2: .* expected a number"),
        ({"skip_norm": 0}, "skip_norm: 0 is not valid"),
    ],
)
def test_a_bad_schedule_is_refused_with_the_options(options, message):
    with pytest.raises(ConfigError, match=message):
        adam(1, **options)


def test_a_users_option_changes_if_its_annotation_admits_a_tensor(scratch_registry):
    @ipu_optim.register("mine")
    def mine(rate, weight_decay, boost: Union[float, tf.Tensor] = 1.0):
        return UpdateRule("Mine", lambda w: (w.value - boost * w.gradient - (w.value if weight_decay else 0),))

    right = INITIAL - np.tensordot(VALUES, GRADIENTS[:, :3], (0, 1))
    assert_allclose(steps(mine(1, boost=listed(VALUES)), weights(), range(3)), right, atol=1e-6)
    with pytest.raises(ConfigError, match="weight_decay changes over the run, so mine is given a tensor"):
        steps(mine(1, weight_decay=listed(VALUES)), weights(), [0])
