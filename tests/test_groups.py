"""Sets of weights with options of their own, against NumPy and against separate optimizers."""

import copy
import pickle

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import ipu_optim
from ipu_optim import ConfigError, adam, adamw, sgd, sgdm
from ipu_optim.step.state import state_of
from ipu_optim.verification import reference
from tests import registered
from tests.harness import train

factory = registered.factory
v1 = tf.compat.v1

RANDOM = np.random.RandomState(0)
INITIAL = np.float32(RANDOM.uniform(-1, 1, (3, 2, 2)))
GRADIENTS = np.float32(RANDOM.uniform(-1, 1, (3, 6, 2, 2)))
"""By weight, and then by step."""


def weights(dtype=np.float32):
    return [tf.Variable(value.astype(dtype), name=f"w{i}") for i, value in enumerate(INITIAL)]


def steps(function, variables, numbers, gradients=GRADIENTS):
    for step in numbers:
        pairs = [(tf.constant(g[step], w.dtype), w) for g, w in zip(gradients, variables)]
        function.optimizer().apply_gradients(pairs)
    return np.array([variable.numpy() for variable in variables])


def test_each_group_has_its_rate_decay_and_algorithm_under_one_clip(mode):
    groups = [
        {"name": "slow", "match": "w0", "learning_rate_scale": 0.1, "weight_decay": 0},
        {"name": "plain", "match": ["w0", "w1"], "optimizer": "sgdm", "learning_rate": 0.3, "weight_decay": 0},
    ]
    function = adamw(0.1, weight_decay=0.2, clip_norm=0.1, loss_scale=64, gradient_accumulation_count=2, groups=groups)
    result = train(function, GRADIENTS, mode, initial=INITIAL)
    means = GRADIENTS.reshape(3, 3, 2, 2, 2).mean(2)
    clipped = means * 0.1 / np.sqrt(np.square(means).sum((0, 2, 3), keepdims=True))
    cases = [("adamw", 0.01, {}), ("sgdm", 0.3, {}), ("adamw", 0.1, {"weight_decay": 0.2})]
    for actual, start, gradients, (name, rate, options) in zip(result.weights, INITIAL, clipped, cases):
        assert_allclose(actual, reference.trained(name, start, [(rate, g) for g in gradients], **options), atol=1e-5)
    names = "learning_rate", "learning_rate/slow", "learning_rate/plain", "gradient_norm/slow", "gradient_norm/plain"
    right = [0.1, 0.01, 0.3, np.linalg.norm(means[0, -1]), np.linalg.norm(means[1, -1])]
    assert_allclose([result.metrics[name] for name in names], right, rtol=1e-5)
    assert [function.get_slot(result.variables[1], name) is None for name in ("m", "momentum")] == [True, False]


@pytest.mark.representatives(3)
def test_a_frozen_group_then_starts_as_a_fresh_optimizer_would(factory):
    options = {"weight_decay": 0.1, "moving_average": 0.5, "master_weights": True}
    function, ours = factory(0.1, groups=[{"match": "w0", "start_step": 2}], **options), weights(np.float16)[:2]
    assert_array_equal(steps(function, ours, range(2))[0], INITIAL[0].astype(np.float16))
    steps(function, ours, range(2, 5))
    alone, theirs = factory(0.1, **options), weights(np.float16)[:1]
    assert_array_equal(ours[0], steps(alone, theirs, range(2, 5))[0])
    with function.averaged_weights(), alone.averaged_weights():
        assert_array_equal(ours[0], theirs[0])


@pytest.mark.representatives(1)
@pytest.mark.parametrize("scale", [{"initial": 8}, {"mode": "auto", "initial": 8, "maximum": 8}])
def test_a_frozen_group_has_no_part_in_the_norm_the_skip_or_the_scale(skipping, mode, scale):
    groups = [{"name": "late", "match": "w0", "start_step": 2}]
    function = sgd(1, groups=groups, clip_norm=1, skip_norm=10, loss_scale=scale)
    result = train(function, [[np.inf, 1e4, 3], [2, 2, 4]], mode)
    assert_allclose(result.history, [[0, -1], [0, -2], [-0.6, -2.8]], rtol=1e-6)
    assert (result.metrics["skipped_steps"], result.metrics["loss_scale"]) == (0, 8)


def test_all_groups_skip_together_and_a_start_counts_applied_updates(skipping):
    function = sgd(1, skip_nonfinite=True, first_step=5, groups=[{"match": "w1"}, {"match": "w2", "start_step": 6}])
    result = train(function, [[1, 1, 1], [np.nan, 1, 1], [1, 1, 1]], "function")
    assert_array_equal(result.history, [[0, 0, 0], [-1, -1, 0], [-2, -2, -1]])


def test_the_rate_of_a_frozen_group_is_reported_as_zero():
    function = sgd(0.5, groups=[{"name": "all", "match": "w", "start_step": 1}])
    variables, rates = weights(), []
    for step in range(2):
        steps(function, variables, [step])
        rates.append(float(function.metrics["learning_rate/all"]))
        assert_allclose(function.metrics["gradient_norm/all"], np.linalg.norm(GRADIENTS[:, step]), rtol=1e-6)
    assert rates == [0, 0.5]


def test_groups_follow_a_rate_and_a_step_from_the_last_stage(mode):
    groups = [{"match": "w0", "learning_rate_scale": 2}, {"match": "w1", "learning_rate": 1, "start_step": 8}]
    function = sgd(outputs=("loss", "learning_rate", "global_step"), groups=groups, scale_learning_rate="linear")
    extra = np.float32([0.25, 0.75, 1, 1]), np.int32([7, 7, 8, 8])
    result = train(function, np.ones((3, 4)), mode, extra=extra, replicas=2)
    assert_allclose(result.history, [[-2, 0, -1], [-6, -2, -3]])


def test_a_warm_up_ramps_a_groups_own_rate_too():
    function = sgd(1, warmup_steps=2, groups=[{"match": "w0", "learning_rate": 4}])
    assert_allclose(train(function, np.ones((2, 3)), "function").history, [[0, 0], [-2, -0.5], [-6, -1.5]])


def test_with_float16_gradients_and_state():
    groups = [{"match": "w0", "beta1": 0.5}, {"match": "w1", "optimizer": "sgdm", "start_step": 1}]
    options = {"gradient_accumulation_count": 2, "loss_scale": 128, "clip_norm": 0.5, "groups": groups}
    function = adam(0.01, gradient_dtype="float16", state_dtype={"m": "float16"}, outline_updates=True, **options)
    narrow, wide = (train(each, GRADIENTS, "function", initial=INITIAL) for each in (function, adam(0.01, **options)))
    assert_allclose(narrow.weights, wide.weights, atol=2e-4)
    assert function.get_slot(narrow.variables[0], "m").dtype == tf.float16


def test_a_second_model_and_a_match_by_variable():
    first, second = weights()[:1], weights()[:1]
    function = adam(0.1, groups=[{"match": [*first, *second], "learning_rate_scale": 0.5}])
    right = reference.trained("adam", INITIAL[0], [(0.05, g) for g in GRADIENTS[0, :3]])
    for variables in first, second:
        assert_allclose(steps(function, variables, range(3))[0], right, atol=1e-5)


def test_a_head_with_no_gradient_in_a_window_is_left_alone():
    (a, b, _), one = weights(), tf.ones([2, 2])
    function = sgdm(1, gradient_accumulation_count=2, groups=[{"match": "w1", "learning_rate_scale": 0.5}])
    for gradient in one, one, None, None:
        function.optimizer().apply_gradients([(one, a), (gradient, b)])
    assert_allclose([a.numpy(), b.numpy()], [INITIAL[0] - 2.9, INITIAL[1] - 0.5], rtol=1e-5)


GROUPS = [{"match": "w0", "start_step": 3, "name": "late"}, {"match": "w1", "optimizer": "nadam"}]
SAME = [{"match": "w1", "name": "renamed"}]
"""These change nothing about the update."""


@pytest.mark.representatives(2)
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(("before", "after"), [(GROUPS, GROUPS), (GROUPS, GROUPS[::-1]), ([], SAME), (SAME, [])])
def test_a_restored_run_goes_on_as_an_unbroken_one_however_it_is_regrouped(tmp_path, before, after, built):
    function, variables = adam(0.1, groups=before), weights()
    steps(function, variables, range(2))
    path = tf.train.Checkpoint(optimizer=function, weights=variables).write(str(tmp_path / "state"))
    right = steps(function, variables, range(2, 6))

    function, variables = adam(0.1, groups=after), weights()
    steps(function, variables, range(built))
    tf.train.Checkpoint(optimizer=function, weights=variables).read(path).assert_consumed()
    assert_allclose(steps(function, variables, range(2, 6)), right, atol=1e-6)


@pytest.mark.representatives(1)
@pytest.mark.parametrize(("before", "after"), [(GROUPS, GROUPS), ([], [{"match": "w1"}])])
def test_so_does_one_that_a_saver_restores(tmp_path, before, after):
    def run(groups, numbers, restore=False):
        with tf.Graph().as_default(), v1.Session() as session:
            variables, given = weights(), v1.placeholder(tf.float32, INITIAL.shape)
            update = adam(0.1, groups=groups).optimizer().apply_gradients(zip(tf.unstack(given), variables))
            saver, path = v1.train.Saver(), str(tmp_path / "state")
            saver.restore(session, path) if restore else session.run(v1.global_variables_initializer())
            for step in numbers:
                session.run(update, {given: GRADIENTS[:, step]})
            saver.save(session, path, write_meta_graph=False)
            return session.run(variables)

    right = run(before, range(6))
    run(before, range(2))
    assert_allclose(run(after, range(2, 6), restore=True), right, atol=1e-6)


@pytest.mark.parametrize("other", ["sgdm", "lamb"])
def test_a_group_that_changes_its_algorithm_is_refused(other, tmp_path):
    function, variables = adam(0.1), weights()
    steps(function, variables, range(2))
    path = tf.train.Checkpoint(optimizer=function, weights=variables).write(str(tmp_path / "state"))
    function = adam(0.1, groups=[{"match": "w0", "optimizer": other}])
    with pytest.raises(ipu_optim.RestoreError, match=f"w0 was trained by adam, and is now by {other}"):
        tf.train.Checkpoint(optimizer=function, weights=weights()).read(path)


def test_a_saver_refuses_to_give_weights_of_different_ages_one_bias_correction(tmp_path):
    def run(groups, restore):
        with tf.Graph().as_default(), v1.Session() as session:
            update = adam(0.1, groups=groups).optimizer().apply_gradients(zip(tf.unstack(GRADIENTS[:, 0]), weights()))
            saver, path = v1.train.Saver(), str(tmp_path / "state")
            saver.restore(session, path) if restore else session.run(v1.global_variables_initializer())
            session.run(update)
            saver.save(session, path)

    run([{"match": "w0", "start_step": 3}, {"match": "w1|w2"}], restore=False)
    run([{"match": "w0", "start_step": 3}, {"match": "w1"}, {"match": "w2"}], restore=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="trained for different numbers of steps"):
        run([{"match": "w0|w1"}, {"match": "w2"}], restore=True)


@pytest.mark.representatives(2)
def test_a_group_adds_no_ops_for_each_weight(factory):
    def ops(count, groups):
        with tf.Graph().as_default() as graph:
            pairs = [(tf.ones([2, 2]), tf.Variable(tf.ones([2, 2]), name=f"w{number}")) for number in range(count)]
            update = factory(0.1, groups=groups).optimizer().apply_gradients(pairs)
            used = v1.graph_util.extract_sub_graph(graph.as_graph_def(), [update.name])
            return len(used.node) + sum(len(function.node_def) for function in used.library.function)

    group = [{"match": "w"}]
    assert ops(6, group) - ops(2, group) == ops(6, []) - ops(2, [])


def test_the_names_under_which_groups_are_stored():
    """Checkpoints hold these, so they must stay."""
    function, variables = adam(0.1, groups=[{"name": "head", "match": "w0"}]), weights()[:1]
    steps(function, variables, [0])
    assert function.get_slot_names() == ["beta1_power.per_weight", "beta2_power.per_weight", "m", "v"]
    assert [name for name in state_of(function).scalars if "head" in name] == [
        "learning_rate/head",
        "gradient_norm/head",
    ]
    with tf.Graph().as_default(), v1.name_scope("outer"):
        adam(0.1, groups=[{"match": "w"}]).optimizer().apply_gradients(zip(tf.unstack(INITIAL), weights()))
        names = {variable.name for variable in v1.global_variables() if "beta1" in variable.name}
    assert names == {f"outer/w{number}/beta1_power.per_weight:0" for number in range(3)}


def test_groups_are_part_of_the_value():
    rate = {"schedule": "cosine", "initial": 1}
    groups = [*GROUPS, {"match": "w2", "learning_rate": rate, "beta1": {**rate, "initial": 0.9}}]
    function = adam(0.1, groups=groups, total_steps=10, weight_decay=rate)
    for same in ipu_optim.from_config(function.to_config()), pickle.loads(pickle.dumps(function)), copy.copy(function):
        assert (same, hash(same)) == (function, hash(function))
    assert function != adam(0.1, groups=groups[::-1], total_steps=10, weight_decay=rate)
    assert adam(0.1, groups=[]) == adam(0.1, groups=None) == adam(0.1)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([{"match": "haed", "name": "top"}], r"groups.0.match: .*'haed'.* matches none of the weights, such as w0"),
        ([{"match": "w"}, {"match": "w1"}], "groups.1 matches only weights that earlier groups have taken"),
        (
            [{"match": "w1", "exclude_from_weight_decay": "^mine$"}],
            "groups.0.exclude_from_weight_decay: .* matches none",
        ),
    ],
)
def test_what_matches_nothing_is_refused(groups, message):
    function, some = sgd(1, groups=groups), [*weights(), tf.Variable(0.0, name="mine")]
    for _ in range(2):  # Trying again does not get round it.
        with pytest.raises(ConfigError, match=message):
            function.optimizer().minimize(lambda: tf.add_n([tf.reduce_sum(weight) for weight in some]))


@pytest.mark.parametrize(
    ("group", "key", "message"),
    [
        ({"match": None}, "match", "is missing"),
        ({"match": "("}, "match", "regular expression"),
        ({"match": []}, "match", "at least one"),
        ({"name": "first"}, "name", "an earlier group"),
        ({"name": "a b"}, "name", "letters, digits"),
        ({"start_step": -1}, "start_step", ">= 0"),
        ({"learning_rate": 1, "learning_rate_scale": 2}, "learning_rate_scale", "keep one"),
        ({"learning_rate": {"schedule": "cosin"}}, "learning_rate.schedule", "'cosine'"),
        ({"weight_decay": {"schedule": "constant", "nope": 1}}, "weight_decay.nope", "no option"),
        ({"clip_norm": 1}, "clip_norm", "all groups share"),
        ({"optimizer": "adamm"}, "optimizer", "Did you mean"),
        ({"optimizer": "sgd", "beta1": 0.5}, "beta1", "a group with sgd has no option"),
        ({"beta1": 1}, "beta1", "< 1"),
    ],
)
def test_a_mistake_names_its_group_and_key(group, key, message):
    with pytest.raises(ConfigError, match=message) as error:
        adam(1, groups=[{"match": "a", "name": "first"}, {"match": "b", **group}])
    assert error.value.key == f"groups.1.{key}"
    assert str(error.value).startswith(error.value.key)
