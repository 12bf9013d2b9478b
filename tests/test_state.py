"""Saving and restoring the step's state, and the moving average of the weights."""

import copy
import pickle

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import ipu_optim
from ipu_optim import adam, sgd
from tests import registered
from tests.harness import Runner, train
from tests.registered import USERS
from tests.shared import python

v1 = tf.compat.v1
factory = registered.factory

# After three of these, a run is in the middle of an accumulation and of a growth interval.
GRADIENTS = np.float32([[1, -2], [3, 1], [-1, 2], [2, 2], [1, np.inf], [1, 1], [-3, 1], [2, -1]]) / 4
OPTIONS = {
    "learning_rate": {"schedule": "cosine", "initial": 0.1, "decay_steps": 5},
    "loss_scale": {"initial": 8, "growth_interval": 2},
    "gradient_accumulation_count": 2,
    "master_weights": True,
    "moving_average": 0.5,
}


class Run:
    def __init__(self, factory, session=None):
        self.weight = tf.Variable(np.float16([1, -1]), name="w")
        self.function, self.session = factory(**OPTIONS), session
        self.checkpoint = tf.train.Checkpoint(w=self.weight, optimizer=self.function)
        if session:
            self.gradient = v1.placeholder(tf.float32, [2])
            self.op = self.step(self.gradient)

    def step(self, gradient):
        return self.function.optimizer().minimize(lambda: tf.reduce_sum(gradient * tf.cast(self.weight, tf.float32)))

    def train(self, gradients):
        for gradient in gradients:
            self.session.run(self.op, {self.gradient: gradient}) if self.session else self.step(gradient)
        slots = [self.function.get_slot(self.weight, name) for name in ("master", "average")]
        state = [*slots, *self.function.metrics.values()]
        return np.hstack(self.session.run(state) if self.session else state)


@pytest.mark.representatives(1)
def test_a_checkpoint_restores_before_the_state_exists(factory, tmp_path):
    first, second = Run(factory), Run(factory)
    first.train(GRADIENTS[:3])
    status = second.checkpoint.read(first.checkpoint.write(str(tmp_path / "a")))
    assert_array_equal(second.train(GRADIENTS[3:]), first.train(GRADIENTS[3:]))
    status.assert_consumed()


def test_a_checkpoint_restores_over_existing_state(tmp_path):
    run = Run(adam)
    run.train(GRADIENTS[:3])
    path, expected = run.checkpoint.write(str(tmp_path / "a")), run.train(GRADIENTS[3:])
    run.checkpoint.read(path).assert_consumed()
    assert_array_equal(run.train(GRADIENTS[3:]), expected)


def test_saving_again_before_any_update_loses_nothing(tmp_path):
    first, second, third = Run(adam), Run(adam), Run(adam)
    first.train(GRADIENTS[:3])
    second.checkpoint.read(first.checkpoint.write(str(tmp_path / "a")))
    third.checkpoint.read(second.checkpoint.write(str(tmp_path / "b"))).assert_consumed()
    assert_array_equal(third.train(GRADIENTS[3:]), first.train(GRADIENTS[3:]))


def test_restoring_into_a_tf_function(tmp_path):
    first, second = Run(adam), Run(adam)
    first.train(GRADIENTS[:3])
    second.checkpoint.read(first.checkpoint.write(str(tmp_path / "a")))
    step = tf.function(lambda gradient, step=second.step: (step(gradient), None)[1])
    second.step = lambda gradient: step(tf.constant(gradient))
    assert_allclose(second.train(GRADIENTS[3:]), first.train(GRADIENTS[3:]), rtol=1e-6)


@pytest.mark.representatives(1)
def test_a_saver_round_trip(factory, tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        run = Run(factory, session)
        session.run(v1.global_variables_initializer())
        run.train(GRADIENTS[:3])
        path, expected = v1.train.Saver().save(session, str(tmp_path / "a")), run.train(GRADIENTS[3:])
    with tf.Graph().as_default(), v1.Session() as session:
        run = Run(factory, session)
        v1.train.Saver().restore(session, path)
        assert_array_equal(run.train(GRADIENTS[3:]), expected)


def test_a_checkpoint_passes_from_eager_mode_to_a_graph(tmp_path):
    first = Run(adam)
    first.train(GRADIENTS[:3])
    path, expected = first.checkpoint.write(str(tmp_path / "a")), first.train(GRADIENTS[3:])
    with tf.Graph().as_default(), v1.Session() as session:
        run = Run(adam, session)
        run.checkpoint.read(path).assert_consumed().run_restore_ops(session)
        assert_allclose(run.train(GRADIENTS[3:]), expected, rtol=1e-6)


SCALARS = [
    *["applied_steps", "averaged_steps", "consecutive_skipped_steps", "finite_streak", "gradient_norm"],
    *["learning_rate", "loss_scale", "micro_batches", "skipped_steps"],
]


@pytest.mark.parametrize("name", ["adam", "stock_adam"])
def test_stored_names_do_not_change(name, scratch_registry, tmp_path):
    """Users' checkpoints hold these, whichever TensorFlow wrote them."""
    factory = ipu_optim.register(name)(USERS[name]) if name in USERS else adam
    run = Run(factory)
    run.train(GRADIENTS[:1])
    keys = [key for key, _ in tf.train.list_variables(run.checkpoint.write(str(tmp_path / "a")))]
    assert {key.split("/.ATTRIBUTES")[0] for key in keys} == {
        "_CHECKPOINTABLE_OBJECT_GRAPH",
        "w",
        *(f"optimizer/{scalar}" for scalar in [*SCALARS, "beta1_power", "beta2_power"]),
        *(f"w/.OPTIMIZER_SLOT/optimizer/{slot}" for slot in ["micro_batch_sum", "average", "m", "master", "v"]),
    }
    with tf.Graph().as_default(), v1.Session() as session:
        Run(factory, session)
        assert {variable.op.name for variable in v1.global_variables()} == {
            *["w", "w/micro_batch_sum", "w/average", "w/master", "w/master/Adam", "w/master/Adam_1"],
            *["beta1_power", "beta2_power"],
            *(f"ipu_optim/{scalar}" for scalar in SCALARS),
        }


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (0.5, 5.875),  # The weights go 8, 7, 6, 5, and one update in between is skipped.
        ({"decay": 0.5, "start_step": 2}, 5.5),
        ({"decay": 0.2, "dynamic_decay": True}, 0.8 * 5 + 0.2 * (9 / 11 * 6 + 2 / 11 * 7.1)),
    ],
)
def test_the_moving_average(settings, expected, mode, skipping):
    function = sgd(1, moving_average=settings, skip_nonfinite=True)
    with Runner(mode) as runner:
        weight, gradient = tf.Variable(0.0), tf.Variable(0.0, trainable=False)
        run = runner.compile(lambda: function.optimizer().minimize(gradient * weight), 1)
        runner.read(weight.assign(8))  # The average starts from what was loaded, and not from the initializer.
        with function.averaged_weights():
            assert runner.read(weight) == 8
        for value in (1, np.nan, 1, 1):
            runner.read(gradient.assign(value)), run()
        with pytest.raises(KeyError), function.averaged_weights():
            assert_allclose(runner.read(weight), expected, rtol=1e-6)
            raise KeyError
        assert runner.read(weight) == 5


def test_the_average_of_float16_weights_is_float32():
    function = sgd(1, moving_average=0.9999)
    result = train(function, [[1]], "function", initial=[2], dtype=tf.float16)
    assert_allclose(function.get_slot(result.variables[0], "average"), 2 - 1e-4, rtol=1e-7)


def test_a_restored_average_can_be_swapped_in_without_training(tmp_path):
    first, second = Run(adam), Run(adam)
    average = first.train(GRADIENTS[:4])[2:4]
    second.checkpoint.read(first.checkpoint.write(str(tmp_path / "a")))
    with second.function.averaged_weights():
        assert_array_equal(second.weight, np.float16(average))
    assert_array_equal(second.train(GRADIENTS[4:]), first.train(GRADIENTS[4:]))


def test_an_optimizers_slot_cannot_replace_the_average(scratch_registry):
    def rule(learning_rate):
        return ipu_optim.UpdateRule("Rule", lambda w, average: (w.value, average), {"average": 0.0})

    function = ipu_optim.register("rule")(rule)(1, moving_average=0.5)
    with pytest.raises(ValueError, match="rule has a slot named 'average'"):
        function.optimizer().apply_gradients([(tf.constant(1.0), tf.Variable(0.0))])


def test_an_optimizers_scalar_does_not_replace_a_counter(scratch_registry, tmp_path):
    def rule(learning_rate):
        scalars = {"applied_steps": (5.0, lambda scalars: scalars["applied_steps"])}
        return ipu_optim.UpdateRule("Rule", lambda w: (w.value,), scalars=scalars)

    function = ipu_optim.register("rule")(rule)(1)
    function.optimizer().apply_gradients([(tf.constant(1.0), tf.Variable(0.0))])
    saved = tf.train.load_checkpoint(tf.train.Checkpoint(o=function).write(str(tmp_path / "a")))
    assert [saved.get_tensor(f"o/applied_steps{end}/.ATTRIBUTES/VARIABLE_VALUE") for end in ("", "_")] == [1, 5]


def test_there_is_no_average_unless_asked_for():
    with pytest.raises(ValueError, match="moving_average option"), sgd(1).averaged_weights():
        pass


def test_each_graph_has_its_own_state():
    function, graphs = ipu_optim.adam(0.1), [tf.Graph(), tf.Graph()]
    for graph in graphs:
        with graph.as_default():
            graph.add_to_collection("update", function.optimizer().minimize(2 * tf.Variable(1.0)))
    for updates, graph in enumerate(graphs, start=1):
        with tf.compat.v1.Session(graph=graph) as session:
            session.run(tf.compat.v1.global_variables_initializer())
            for _ in range(updates):
                session.run(graph.get_collection("update"))
            assert session.run(function.metrics)["applied_steps"] == updates
            assert len(session.run(function.variables())) == len(tf.compat.v1.global_variables()) - 1


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_state_of_its_own_and_never_loses_any(duplicate):
    original = adam({"schedule": "cosine", "initial": 0.1, "decay_steps": 9}, loss_scale=8, warmup_steps=2)
    twin, weight = duplicate(original), tf.Variable(1.0)
    twin.optimizer().minimize(lambda: weight * weight)
    assert twin == original
    assert [function.metrics["applied_steps"].numpy() for function in (twin, original)] == [1, 0]
    with pytest.raises(TypeError, match=r"has state.*tf\.train\.Checkpoint"):
        duplicate(twin)


def test_a_restored_function_is_not_copied_without_its_state(tmp_path):
    used, restored, weight = adam(0.1), adam(0.1), tf.Variable(1.0)
    used.optimizer().minimize(lambda: weight * weight)
    path = tf.train.Checkpoint(optimizer=used).save(str(tmp_path / "state"))
    tf.train.Checkpoint(optimizer=restored).restore(path).expect_partial()
    with pytest.raises(TypeError, match="has state"):
        copy.deepcopy(restored)


@pytest.mark.processes
def test_a_pickle_registers_a_users_optimizer_in_another_process(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import ipu_optim, tensorflow as tf\n"
        "@ipu_optim.register('mine')\n"
        "def mine(learning_rate): return tf.compat.v1.train.GradientDescentOptimizer(learning_rate)\n"
    )
    python("-c", "import mine, pickle; open('f', 'wb').write(pickle.dumps(mine.mine(0.5)))", cwd=tmp_path)
    loaded = python("-c", "import pickle; print(pickle.load(open('f', 'rb')))", cwd=tmp_path)
    assert loaded.stdout == "mine(learning_rate=0.5)\n"
