"""16-bit weights, float32 copies, small state, norms and outlining."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import ipu_optim
from ipu_optim import ConfigError, adam, lamb, lars, sgd, sgdm
from ipu_optim.step import clipping
from tests import registered
from tests.harness import Runner, train
from tests.registered import USERS

factory = registered.factory

HALVES = [tf.float16, tf.bfloat16]
START = np.float32([0.5, -1.25, 2.0])
GRADIENTS = np.random.RandomState(0).randint(-64, 64, (6, 3)) / 32  # 16 bits hold them exactly.


def rounded(values, dtype):
    return tf.cast(tf.cast(values, dtype), tf.float32).numpy()


def run(function, gradients=GRADIENTS, dtype=tf.float32, start=START):
    """Update one weight eagerly, from gradients that are already scaled, and return it."""
    weight, optimizer = tf.Variable(tf.cast(start, dtype), name="w"), function.optimizer()
    for gradient in gradients:
        optimizer.apply_gradients([(tf.constant(gradient, tf.float32), weight)])
    return weight


def value(weight):
    return tf.cast(weight, tf.float32).numpy()


@pytest.mark.representatives(1)
def test_master_weights_follow_the_float32_run(factory):
    options = {"learning_rate": 1e-3, "weight_decay": 0.1}
    expected = value(run(factory(**options)))
    for dtype in HALVES:
        function = factory(master_weights=True, **options)
        weight = run(function, dtype=dtype)
        assert_allclose(function.get_slot(weight, "master"), expected, rtol=1e-6, atol=1e-9)
        assert_array_equal(value(weight), rounded(function.get_slot(weight, "master"), dtype))


@pytest.mark.representatives(5)
def test_without_master_weights_only_the_result_is_rounded(factory):
    dtype = tf.float16
    tiny = GRADIENTS[:1] * 1e-5  # Their squares are far below float16's range.
    function = factory(0.1, master_weights=False)
    assert_array_equal(value(run(function, tiny, dtype)), rounded(run(factory(0.1), tiny), dtype))
    assert {v.dtype for v in function.variables()} <= {tf.float32, tf.int32}


@pytest.mark.representatives(2)
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("master_weights", "expected"), [(False, 1.0), (None, 1 - 2**-7)])
@pytest.mark.usefixtures("no_compile_check")
def test_small_updates_add_up_only_in_master_weights(dtype, master_weights, expected, mode):
    function = sgd(2**-13, master_weights=master_weights, loss_scale=128)
    assert train(function, [[1] * 64], mode, initial=[1], dtype=dtype, repeat_count=64).w == expected


def test_a_master_weight_follows_an_assignment():
    function = sgd(1, master_weights=True)
    weight = run(function, [[1e-4, 1e-4]], tf.float16, [1.0, 1.0])
    weight[1].assign(5)
    function.optimizer().apply_gradients([(tf.zeros([2]), weight)])
    assert_allclose(function.get_slot(weight, "master"), [1 - 1e-4, 5], rtol=1e-7)


def test_patterns_see_the_name_of_the_weight_and_not_of_its_copy():
    function = ipu_optim.adamw(1, weight_decay=0.5, exclude_from_weight_decay="^w$", master_weights=True)
    assert_array_equal(value(run(function, np.zeros((1, 3)), tf.float16)), START)


def test_a_constraint_holds_for_a_master_weight():
    weight = tf.Variable(np.float16(1), constraint=lambda w: tf.maximum(w, 0.5))
    sgd(1, master_weights=True).optimizer().apply_gradients([(tf.constant(3.0), weight)])
    assert weight.numpy() == 0.5


def test_a_loss_scale_keeps_small_float16_gradients(mode):
    def weight(scale):
        return train(sgd(2**20, loss_scale=scale), [[2**-30]], mode, dtype=tf.float16).w

    assert (weight(1), weight(1024)) == (0, -(2**-10))


def test_state_dtype_by_slot():
    function = adam(0.1, state_dtype={"m": "float16"})
    weight = run(function)
    assert [function.get_slot(weight, slot).dtype for slot in "mv"] == [tf.float16, tf.float32]
    with pytest.raises(ConfigError, match=r"state_dtype.mm.*it has m, v"):
        run(adam(0.1, state_dtype={"mm": "float16"}))


def test_float16_state_saturates():
    assert value(run(sgdm(1, momentum=0.5, state_dtype="float16"), [1e6, 0], start=0.0)) == -1e6 - 65504 / 2


@pytest.mark.parametrize("name", USERS)
def test_a_stock_optimizer_refuses_small_state(name, scratch_registry):
    with pytest.raises(ConfigError, match="UpdateRule"):
        run(ipu_optim.register(name)(USERS[name])(0.1, state_dtype="float16"))


def test_float64_is_refused():
    with pytest.raises(TypeError, match="w is float64"):
        run(sgd(1), dtype=tf.float64)


@pytest.mark.parametrize("size", [0, 1e-36, 1e-22, 1e-12, 1, 1e17, 1e19, 5e37])
@pytest.mark.parametrize("parts", [[[3, 4]], [[3], [0, 4]]])
def test_norms_cover_all_of_float32(size, parts):
    assert_allclose(clipping.norm(*(tf.constant(part, tf.float32) * size for part in parts)), 5 * size, rtol=1e-6)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_norm_shows_what_is_not_finite(bad):
    assert not np.isfinite(clipping.norm(tf.constant([1.0, bad]), tf.constant(1e-30)))


@pytest.mark.representatives(1)
@pytest.mark.parametrize(("dtype", "size"), [(tf.float16, 2.0**13), (tf.bfloat16, 2.0**100), (tf.float32, 1e30)])
@pytest.mark.usefixtures("no_compile_check")
def test_huge_gradients_are_clipped_and_not_skipped(dtype, size, mode):
    result = train(sgd(5, clip_norm=1, skip_nonfinite=True), [[3 * size], [4 * size]], mode, dtype=dtype)
    assert_allclose([*result.weights, result.metrics["gradient_norm"]], [-3, -4, 5 * size], rtol=1e-6)


def test_a_huge_tensor_is_clipped():
    assert_allclose(value(run(sgd(5, clip_tensor_norm=1), [[3e30, 4e30]], start=[0.0, 0.0])), [-3, -4], rtol=1e-6)


@pytest.mark.parametrize(("dtype", "size"), [(tf.float16, 2**10), (tf.float16, 2**-13), (tf.float32, 2**-80)])
@pytest.mark.parametrize("function", [lambda: lamb(0.5), lambda: lars(0.5, trust_coefficient=1)])
def test_trust_ratios_are_free_of_the_weights_scale(function, dtype, size):
    assert_allclose(value(run(function(), [[1, 1]], dtype, [4.0 * size] * 2)), 2 * size, rtol=1e-6)


@pytest.mark.representatives(9)
def test_zero_gradients_and_weights_stay_zero(factory):
    assert_array_equal(value(run(factory(0.1), np.zeros((2, 3)), start=np.zeros(3))), 0)


@pytest.mark.representatives(4)
def test_outlining_changes_no_value(factory, monkeypatch):
    def trained(**options):
        return value(run(factory(0.1, **options), dtype=tf.float16))

    calls = []

    def outlined_function(function, **_):  # A function of its own, as on the device.
        calls.append(function)
        return tf.function(function, autograph=False)

    monkeypatch.setattr(ipu_optim.ipu, "outlined_function", outlined_function)
    if factory.__name__ == "own_momentum":
        with pytest.raises(ConfigError, match="no update per weight"):
            trained(outline_updates=True)
    else:
        assert_allclose(trained(outline_updates=True), trained(), rtol=1e-3)
        assert len(calls) == 1


@pytest.mark.representatives(1)
@pytest.mark.parametrize("way", ["checkpoint", "saver"])
@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_a_checkpoint_without_a_copy_opens_in_a_graph_and_one_with_a_copy_keeps_it(name, way, tmp_path):
    """Each part makes 5 updates of 2**-13, and float16 has steps of 2**-11 below 1."""

    def part(source, target, **options):
        with Runner("graph") as runner:
            weight, function = tf.Variable(np.float16(1), name="faster"), ipu_optim.get(name)(2**-13, **options)
            update, session = function.optimizer().minimize(2 * tf.cast(weight, tf.float32) / 2), runner.session
            saver, checkpoint = tf.compat.v1.train.Saver(), tf.train.Checkpoint(w=weight, optimizer=function)
            if source is None:
                session.run(tf.compat.v1.global_variables_initializer())
            elif way == "saver":
                saver.restore(session, source)
            else:
                checkpoint.read(source).assert_existing_objects_matched().run_restore_ops()
            for _ in range(5):
                session.run(update)
            path = (
                saver.save(session, str(tmp_path / target))
                if way == "saver"
                else checkpoint.write(str(tmp_path / target))
            )
            return path, session.run([*filter(tf.is_tensor, [function.get_slot(weight, "master")])])

    path, _ = part(None, "none", master_weights=False)
    path, first = part(path, "first")
    _, second = part(path, "second")
    assert_allclose([*first, *second], [1 - 5 * 2**-13, 1 - 10 * 2**-13], rtol=0, atol=2**-20)
