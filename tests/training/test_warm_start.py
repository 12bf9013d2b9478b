"""After a warm start, the next update must be the one that the stock optimizer goes on to make."""

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim.training import TrainingError, warm_start
from tests.training.tasks import assert_close, run, stored

v1 = tf.compat.v1
GRADIENTS = np.float32([[1, -2, 3], [0.5, 4, -1], [-3, 1, 2], [2, 2, -0.1]])
STOCK = {
    "momentum": (lambda: v1.train.MomentumOptimizer(0.1, 0.9), lambda: ipu_optim.sgdm(0.1)),
    "adam": (lambda: v1.train.AdamOptimizer(0.1), lambda: ipu_optim.adam(0.1)),
    "keras momentum": (lambda: tf.keras.optimizers.SGD(0.1, 0.9), lambda: ipu_optim.sgdm(0.1)),
    "keras velocity": (lambda: tf.keras.optimizers.SGD(0.1, 0.9), lambda: ipu_optim.sgdm(0.1, rate_in_momentum=True)),
    "keras adam": (lambda: tf.keras.optimizers.Adam(0.1), lambda: ipu_optim.adam(0.1, epsilon=1e-7)),
}


def saver_checkpoint(folder, kind):
    """Save after three updates, and return the weight after a fourth."""
    with tf.Graph().as_default(), v1.Session() as session, v1.variable_scope("model"):
        w, gradient = v1.get_variable("w", initializer=tf.ones(3)), v1.placeholder(tf.float32, [3])
        update = STOCK[kind][0]().apply_gradients([(gradient, w)])
        session.run(v1.global_variables_initializer())
        for g in GRADIENTS:
            v1.train.Saver().save(session, str(folder / "stock"))
            session.run(update, {gradient: g})
        return session.run(w)


def object_checkpoint(folder, kind):
    w, optimizer = tf.Variable(tf.ones(3), name="model/w"), STOCK[kind][0]()
    for g in GRADIENTS:
        tf.train.Checkpoint(net=tf.train.Checkpoint(kernel=w), opt=optimizer).write(str(folder / "stock"))
        optimizer.apply_gradients([(tf.constant(g), w)])
    return w.numpy()


@pytest.mark.representatives(4)
@pytest.mark.parametrize(
    ("write", "kind"),
    [*((saver_checkpoint, kind) for kind in list(STOCK)[:2]), *((object_checkpoint, k) for k in STOCK)],
)
def test_the_moments_carry_over(tmp_path, mode, write, kind):
    expected = write(tmp_path, kind)
    function = STOCK[kind][1]()
    if mode == "function":
        w = tf.Variable(tf.zeros(3), name="model/w")
        warm_start(tmp_path / "stock", [w], function)
        tf.function(lambda: [function.optimizer().apply_gradients([(tf.constant(GRADIENTS[-1]), w)]), w][1:])()
        actual = w.numpy()
    else:
        with tf.Graph().as_default(), v1.Session() as session:
            w = tf.Variable(tf.zeros(3), name="model/w")
            update = function.optimizer().apply_gradients([(tf.constant(GRADIENTS[-1]), w)])
            session.run(v1.global_variables_initializer())
            warm_start(tmp_path / "stock", [w], function, session)
            session.run(update)
            actual = session.run(w)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_mapping_finds_a_weight_by_its_path(tmp_path):
    object_checkpoint(tmp_path, "momentum")
    w = tf.Variable(tf.zeros(3))
    warm_start(tmp_path / "stock", {"net/kernel": w})
    np.testing.assert_allclose(w.numpy(), 1 - 0.1 * np.float32([2.71, 1.9, 1]) @ GRADIENTS[:3], atol=1e-6)


def test_a_misfit_loads_nothing(tmp_path):
    saver_checkpoint(tmp_path, "momentum")
    w, other = tf.Variable(tf.zeros(3), name="model/w"), tf.Variable(0.0, name="other")
    with pytest.raises(TrainingError, match="it has momentum for model/w, where adam keeps m, v"):
        warm_start(tmp_path, [w], ipu_optim.adam(0.1))
    with pytest.raises(TrainingError, match=r"other is not in the checkpoint\nIts variables are: model/w"):
        warm_start(tmp_path, [w, other])
    with pytest.raises(TrainingError, match="no checkpoint at"):
        warm_start(tmp_path / "missing", [w])
    assert not w.numpy().any()


def test_a_bad_option_is_not_blamed_on_the_checkpoint(tmp_path):
    saver_checkpoint(tmp_path, "adam")
    function = ipu_optim.adam(0.1, state_dtype={"x": "float16"})
    with pytest.raises(ipu_optim.ConfigError, match="no such slot"):
        warm_start(tmp_path, [tf.Variable(tf.zeros(3), name="model/w")], function)


def test_state_that_is_not_understood_is_refused(tmp_path):
    w, stock = tf.Variable([1.0], name="w"), v1.train.RMSPropOptimizer(0.1)
    stock.apply_gradients([(tf.ones(1), w)])
    tf.train.Checkpoint(w=w, optimizer=stock).write(str(tmp_path / "stock"))
    with pytest.raises(TrainingError, match="neither momentum nor Adam"):
        warm_start(tmp_path / "stock", [w], ipu_optim.rmsprop(0.1))


def test_float16_moments_keep_their_meaning(tmp_path):
    expected, w = saver_checkpoint(tmp_path, "adam"), tf.Variable(tf.zeros(3), name="model/w")
    function = ipu_optim.adam(0.1, state_dtype="float16", epsilon=1e-6)
    warm_start(tmp_path, [w], function)
    function.optimizer().apply_gradients([(tf.constant(GRADIENTS[-1]), w)])
    np.testing.assert_allclose(w.numpy(), expected, atol=1e-3)


def test_a_new_run_starts_from_another(tmp_path):
    task = {"shuffle": "no"}
    run(tmp_path / "first", 25, task)  # Four epochs exactly, so the next run's data follows on.
    start = {"initial_checkpoint": str(tmp_path / "first")}
    second = run(tmp_path / "second", 3, task, start)
    still = run(tmp_path / "third", 1, task, {**start, "keep_moments": False}, optimizer="sgdm", learning_rate=0.0)
    assert_close(still.weights, {"first": stored(tmp_path / "first")["weights/first"]}, 0)
    assert_close(second.weights, run(tmp_path / "first", 28, task).weights, 0)


@pytest.mark.parametrize("with_function", [False, True])
@pytest.mark.parametrize("options", [{"optimizer": "schedule_free_adamw"}, {"optimizer": "sgd", "moving_average": 0.5}])
def test_an_average_starts_anew_from_the_loaded_weights(options, with_function, tmp_path):
    w, function = tf.Variable(5.0, name="w"), ipu_optim.from_config({**options, "learning_rate": 1})
    tf.train.Checkpoint(w=w).write(str(tmp_path / "alone"))
    for _ in range(3):
        function.optimizer().minimize(lambda: 1 * w)
    warm_start(tmp_path / "alone", [w], function if with_function else None)
    with function.averaged_weights():
        assert w.numpy() == 5
