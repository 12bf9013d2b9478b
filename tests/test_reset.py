"""Starting again with a function that has been used, and options that cannot be changed."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

from ipu_optim import ConfigError, adam, sgd
from tests import registered
from tests.harness import Runner
from tests.test_state import GRADIENTS, Run

factory = registered.factory
ENDING = {"schedule": "cosine", "initial": 0.5, "decay_steps": 2}


@pytest.mark.representatives(4)
def test_a_run_repeats_after_a_reset(factory):
    run = Run(factory)
    first = run.train(GRADIENTS[:7])
    run.function.reset()
    run.weight.assign([1, -1])
    assert_array_equal(run.train(GRADIENTS[:7]), first)


def test_in_a_session():
    with Runner("graph") as runner:
        weight, function = tf.Variable(0.0), adam(ENDING)
        update = function.optimizer().minimize(2 * weight)
        runner.read(tf.compat.v1.global_variables_initializer())
        runner.read(update)
        function.reset()
        runner.read(update)
        assert np.isclose(runner.read(weight), -1) and runner.read(function.metrics["applied_steps"]) == 1
    with pytest.raises(ValueError, match="only in a session"):
        function.reset()


def test_a_reset_forgets_a_restore_that_is_still_waiting(tmp_path):
    first, second = Run(adam), Run(adam)
    expected = first.train(GRADIENTS[:3])
    second.checkpoint.read(first.checkpoint.write(str(tmp_path / "state"))).expect_partial()
    second.function.reset()
    second.weight.assign([1, -1])
    assert_array_equal(second.train(GRADIENTS[:3]), expected)


def test_a_new_model_after_the_schedule_has_ended():
    function, old, new = adam(ENDING), tf.Variable(0.0), tf.Variable(0.0)
    for _ in range(3):  # The old model may go on.
        function.optimizer().minimize(lambda: 2 * old)
    with pytest.raises(ConfigError, match=r"made 3 updates .* reset\(\)"):
        function.optimizer().minimize(lambda: 2 * new)
    function.reset()
    for _ in range(3):
        function.optimizer().minimize(lambda: 2 * new)
    assert new.numpy() == old.numpy() == pytest.approx(-0.75, rel=1e-5)


def test_a_second_model_may_join_during_a_warm_up():
    function, first, second = sgd(1.0, warmup_steps=2), tf.Variable(0.0), tf.Variable(0.0)
    for weight in first, second:
        function.optimizer().minimize(lambda weight=weight: 2 * weight)
    assert (first.numpy(), second.numpy()) == (0, -1)


@pytest.mark.parametrize("name", ["learning_rate", "beta1", "clip_norm"])
def test_an_option_cannot_be_assigned(name):
    with pytest.raises(AttributeError, match=rf"{name} is fixed .* tf\.Variable"):
        setattr(adam(0.1), name, 0.5)
