"""A weight for which an initial checkpoint has no moments takes the steps of a fresh optimizer."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from ipu_optim import adam
from ipu_optim.training import Task, TrainingError, train, warm_start


def task():
    """Both gradients are 1."""
    a, b = tf.Variable(0.0, name="a"), tf.Variable(0.0, name="b")
    return Task([lambda x: a * x, lambda h: h + b], np.ones(8, np.float32), 1)


@pytest.fixture(scope="module")
def narrow_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("narrow")
    train(
        {"optimizer": "adam", "learning_rate": 1, "var_list": "a", "task": task}, run_dir=folder, steps=200, quiet=True
    )
    return str(folder)


def test_in_the_trainer_and_after_resuming(narrow_run, tmp_path):
    config = {"optimizer": "adam", "learning_rate": 1, "task": task, "trainer": {"initial_checkpoint": narrow_run}}
    for steps in 3, 10:
        weights = train(config, run_dir=tmp_path, steps=steps, quiet=True).weights
        assert_allclose([weights["a"], weights["b"]], [-200 - steps, -steps], rtol=1e-4)
    again = {**config, "trainer": {"initial_checkpoint": str(tmp_path)}}
    assert_allclose(train(again, run_dir=tmp_path / "again", steps=2, quiet=True).weights["b"], -12, rtol=1e-4)


def test_with_warm_start(narrow_run):
    function, (a, b) = adam(1), [tf.Variable(0.0, name=name) for name in "ab"]
    warm_start(narrow_run, [a, b], function)
    for _ in range(5):
        function.optimizer().minimize(lambda: a + b)
    assert_allclose([a, b], [-205, -5], rtol=1e-4)


def test_an_update_that_is_traced_already_is_refused(narrow_run):
    function, (a, b) = adam(1), [tf.Variable(0.0, name=name) for name in "ab"]
    tf.function(lambda: [function.optimizer().minimize(lambda: a + b)][:0]).get_concrete_function()
    with pytest.raises(TrainingError, match="bias correction"):
        warm_start(narrow_run, [a, b], function)
    assert a.numpy() == 0
