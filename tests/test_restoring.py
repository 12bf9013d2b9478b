"""A checkpoint that is restored under other options. Unless a test says otherwise: rate 1, gradient 1, from 0."""

import gc
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from ipu_optim import RestoreError, adam, adamw, rmsprop, schedule_free_adamw, sgd, sgdm
from ipu_optim.verification import reference
from tests.keras_optimizer.networks import fit, network
from tests.test_sharing import Loop, looping

v1 = tf.compat.v1
RELEASED = Path(__file__).parent / "released" / "format-1" / "sdk-like"


def resumed(first, before, second, after, folder, style="eager", **outputs):
    """Train with one function, restore into another, and return the weight after more micro-batches."""
    for function, gradients in (first, before), (second, after):
        with looping(style) as loop:
            weight = tf.Variable(0.0, name="w")
            update = loop.build(function, [weight], **(outputs if "outputs" in function.to_config() else {}))
            checkpoint, prefix = tf.train.Checkpoint(w=weight, optimizer=function), str(folder / "state")
            loop.start()
            if function is second:
                v1.train.Saver().restore(loop.session, prefix) if loop.session else checkpoint.read(
                    prefix
                ).expect_partial()
            list(map(update, gradients))
            if function is first:
                v1.train.Saver().save(loop.session, prefix) if loop.session else checkpoint.write(prefix)
            (value,) = loop.read([weight])
    return value


@pytest.mark.parametrize("style", ["eager", "graph"])
@pytest.mark.parametrize(("old", "new"), [(1024, 8), (1024, 1), (1, 8), (8, {"initial": 64})])
def test_another_loss_scale_inside_a_window(old, new, style, tmp_path):
    first, second = (sgd(1, gradient_accumulation_count=2, loss_scale=scale) for scale in (old, new))
    style = "eager" if isinstance(new, dict) else style  # Saver cannot fill in a dynamic scale's further variables.
    assert resumed(first, [1], second, [3, 4, 6], tmp_path, style) == -7


@pytest.mark.parametrize("style", ["eager", "graph"])
@pytest.mark.parametrize(("count", "after", "right"), [(2, [6], -3), (3, [6, 1, 1, 1], -4), (5, [6, 8], -4)])
def test_another_count_inside_a_window(count, after, right, style, tmp_path):
    first, second = (sgd(1, gradient_accumulation_count=each) for each in (4, count))
    assert_allclose(resumed(first, [1, 2, 3], second, after, tmp_path, style), right, rtol=1e-6)


def test_a_window_that_cannot_go_on_is_refused(tmp_path):
    with pytest.raises(RestoreError, match=r"3 micro-batches .* gradient_accumulation_count is now unset"):
        resumed(sgd(1, gradient_accumulation_count=4), [9] * 3, sgd(1), [1], tmp_path)
    weighted = sgd(1, gradient_accumulation_count=2, outputs=("loss", "weight"))
    with pytest.raises(RestoreError, match="outputs now has no 'weight'"):
        resumed(weighted, [9], sgd(1, gradient_accumulation_count=2), [1, 1], tmp_path, weight=tf.identity)


def test_a_refused_checkpoint_changes_nothing(tmp_path):
    saved, weight, first, function = tf.Variable(0.0), tf.Variable(5.0), sgdm(1), adam(1)
    Loop("eager").build(first, [saved])(1)
    path = tf.train.Checkpoint(w=saved, optimizer=first).write(str(tmp_path / "state"))
    with pytest.raises(RestoreError, match=r"(?s)was sgdm, and is now adam.*leave the optimizer out"):
        tf.train.Checkpoint(w=weight, optimizer=function).read(path)
    assert (weight.numpy(), function.metrics["applied_steps"].numpy()) == (5, 0)


@pytest.mark.parametrize(("old", "new"), [("float32", "float16"), ("float16", "float32")])
def test_another_gradient_dtype_inside_a_window(old, new, tmp_path):
    first, second = (sgd(1, gradient_accumulation_count=3, gradient_dtype=dtype) for dtype in (old, new))
    assert resumed(first, [1, 2], second, [6], tmp_path) == -3


@pytest.mark.parametrize(("old", "new"), [("float32", "float16"), ("float16", "bfloat16"), ("float16", "float32")])
def test_another_state_dtype(old, new, tmp_path):
    first, second = (adam(1, epsilon=1e-6, state_dtype=dtype) for dtype in (old, new))
    right = reference.trained("adam", 0, [(1, gradient) for gradient in (10, 30, -20)])
    assert_allclose(resumed(first, [10, 30], second, [-20], tmp_path), right, rtol=3e-3)


@pytest.mark.parametrize("function", [lambda: schedule_free_adamw(1, beta1=0.5), lambda: sgd(1, moving_average=0.5)])
def test_what_is_saved_inside_averaged_weights_gives_the_average_and_does_not_resume(function, tmp_path):
    weight, loaded, first = tf.Variable(0.0), tf.Variable(0.0), function()
    list(map(Loop("eager").build(first, [weight]), [1, 1, 1]))
    with first.averaged_weights():
        average, path = weight.numpy(), tf.train.Checkpoint(w=weight, optimizer=first).write(str(tmp_path / "state"))
    with pytest.raises(RestoreError, match=r"saved inside averaged_weights\(\)"):
        tf.train.Checkpoint(w=loaded, optimizer=function()).read(path)
    tf.train.Checkpoint(w=loaded).read(path).expect_partial()
    assert loaded.numpy() == average != weight.numpy()


def test_a_saver_inside_averaged_weights_saves_a_run_that_stands_at_its_average(tmp_path):
    with looping("graph") as loop:
        weight, function = tf.Variable(0.0), schedule_free_adamw(1, beta1=0.5)
        update, saver = loop.build(function, [weight]), v1.train.Saver()
        loop.start()
        list(map(update, [1, 1, 1]))
        with function.averaged_weights():
            path = saver.save(loop.session, str(tmp_path / "state"))
        saver.restore(loop.session, path)
        with function.averaged_weights():
            assert_allclose(loop.read([weight]), [-2], rtol=1e-4)


def test_the_algorithm_of_a_format_1_checkpoint_is_told_by_its_slots():
    function, weights = adam(1), [tf.Variable(np.zeros(2, dtype)) for dtype in (np.float16, np.float32)]
    with pytest.raises(RestoreError, match="it has momentum for Variable, where adam keeps m, v"):
        checkpoint = tf.train.Checkpoint(weights=weights, optimizer=function)
        checkpoint.read(str(RELEASED / "checkpoint_weighted" / "state")).expect_partial()
    assert function.metrics["applied_steps"].numpy() == 0


def test_an_algorithm_with_the_same_slots_goes_on(tmp_path):
    ours = resumed(adam(1), [1, 3], adamw(1), [-2], tmp_path)
    weight = tf.Variable(0.0)
    list(map(Loop("eager").build(adam(1), [weight]), [1, 3, -2]))
    assert_allclose(ours, weight.numpy(), rtol=1e-6)


def test_another_algorithms_state_is_refused_into_keras(tmp_path):
    def checkpoint(model):
        return tf.train.Checkpoint(model=model, optimizer=model.optimizer)

    first, second = (network(factory(0.1).keras_optimizer()) for factory in (sgdm, adam))
    fit(first)
    with pytest.raises(RestoreError, match="was sgdm, and is now adam"):
        checkpoint(second).read(checkpoint(first).write(str(tmp_path / "state")))


def test_tensorflow_finds_nothing_unused_in_a_checkpoint_that_fits(tmp_path, caplog):
    weight, first, second = tf.Variable(0.0), adam(1), adam(1)
    Loop("eager").build(first, [weight])(1)
    path = tf.train.Checkpoint(w=weight, optimizer=first).write(str(tmp_path / "state"))
    Loop("eager").build(second, [weight])(1)
    gc.collect()
    caplog.clear()
    tf.train.Checkpoint(w=weight, optimizer=second).read(path).assert_consumed()
    del second
    gc.collect()
    assert "checkpoint" not in caplog.text.lower()


@pytest.mark.parametrize("labelled", [True, False])
def test_a_slot_of_the_same_name_does_not_make_the_same_algorithm(labelled, tmp_path):
    function, weights = rmsprop(1, momentum=0.9), [tf.Variable(np.zeros(2, dtype)) for dtype in ("f2", "f4")]
    with pytest.raises(RestoreError, match=r"was sgdm, and is now rmsprop|rmsprop keeps momentum, rms"):
        if labelled:
            resumed(sgdm(1), [1], function, [], tmp_path)
        else:
            checkpoint = tf.train.Checkpoint(weights=weights, optimizer=function)
            checkpoint.read(str(RELEASED / "checkpoint_weighted" / "state")).expect_partial()
    assert function.metrics["applied_steps"].numpy() == 0


def test_a_second_models_unfinished_window_is_refused(tmp_path):
    a, b, function, loop = tf.Variable(0.0), tf.Variable(0.0), sgd(1, gradient_accumulation_count=2), Loop("eager")
    for weight in a, a, b:
        loop.build(function, [weight])(1)
    path = tf.train.Checkpoint(a=a, b=b, optimizer=function).write(str(tmp_path / "state"))
    with pytest.raises(RestoreError, match=r"1 micro-batches .* is now unset"):
        tf.train.Checkpoint(a=a, b=b, optimizer=sgd(1)).read(path).expect_partial()


def test_going_back_forgets_the_sum_of_a_weight_that_joined_since(tmp_path):
    a, b, function, loop = tf.Variable(0.0), tf.Variable(0.0), sgd(1, gradient_accumulation_count=2), Loop("eager")
    checkpoint, both = tf.train.Checkpoint(a=a, b=b, optimizer=function), loop.build(function, [a, b])
    list(map(loop.build(function, [a]), [1, 1]))
    path = checkpoint.write(str(tmp_path / "state"))
    both(100)
    checkpoint.read(path).expect_partial()
    both(1), both(1)
    assert loop.read([a, b]) == [-2, -1]


def test_the_later_of_two_restores_wins_for_a_weight_that_is_created_afterwards(tmp_path):
    model, function, paths = tf.Module(), sgdm(1), []
    model.w = tf.Variable(0.0)
    for name in "first", "second":
        Loop("eager").build(function, [model.w])(1)
        paths.append(tf.train.Checkpoint(model=model, optimizer=function).write(str(tmp_path / name)))
    model, function = tf.Module(), sgdm(1)
    for path in paths:
        tf.train.Checkpoint(model=model, optimizer=function).read(path).expect_partial()
    model.w = tf.Variable(0.0)
    Loop("eager").build(function, [model.w])(1)
    assert_allclose(model.w.numpy(), -2.9 - 2.71, rtol=1e-6)


def test_format_1s_slots_of_a_mirrored_strategy_are_not_taken_for_another_algorithms():
    function = sgdm(0.1)
    checkpoint = tf.train.Checkpoint(w=tf.Variable(0.0, name="w"), optimizer=function)
    checkpoint.read(str(RELEASED / "mirrored" / "sgdm")).expect_partial()
    assert function.metrics["applied_steps"].numpy() == 3
