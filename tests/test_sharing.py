"""One optimizer function among several models, heads and traces. Unless a test says otherwise: rate 1, from 0."""

import contextlib
import itertools

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import ipu_optim
from ipu_optim import RestoreError, adam, sgd, sgdm
from ipu_optim._compat.keras import keras
from ipu_optim.verification import reference
from tests import registered

v1 = tf.compat.v1
factory = registered.factory
GRADIENTS = np.float32(np.random.RandomState(0).randn(12))


class Loop:
    """Builds updates in one of three styles, and calls them with a gradient."""

    def __init__(self, style):
        self.style, self.session = style, None

    def build(self, function, weights, idle=(), **outputs):
        def update(gradient):
            optimizer = function.optimizer(**{key: make(gradient) for key, make in outputs.items()})
            return optimizer.minimize(lambda: gradient * sum(weights), var_list=[*weights, *idle])

        if self.session:
            fed = v1.placeholder(tf.float32, [])
            op = update(fed)
            return lambda gradient: self.session.run(op, {fed: gradient})
        call = tf.function(lambda gradient: (update(gradient), None)[1]) if self.style == "function" else update
        return lambda gradient: call(tf.constant(gradient, tf.float32))

    def start(self):
        if self.session:
            self.session.run(v1.global_variables_initializer())

    def read(self, variables):
        return self.session.run(variables) if self.session else [variable.numpy() for variable in variables]


@contextlib.contextmanager
def looping(style):
    loop = Loop(style)
    with contextlib.ExitStack() as stack:
        if style == "graph":
            stack.enter_context(tf.Graph().as_default())
            loop.session = stack.enter_context(v1.Session())
        yield loop


@pytest.fixture(params=["eager", "function", "graph"])
def loop(request):
    with looping(request.param) as loop:
        yield loop


def weights(names):
    return [tf.Variable(0.0, name=name) for name in names]


def test_equal_functions_do_not_share_a_trace():
    weight, first, second = tf.Variable(0.0), sgdm(1.0), sgdm(1.0)
    step = tf.function(lambda function: (function.optimizer().minimize(lambda: 1 * weight), None)[1])
    moved = []
    for function in first, second, first:
        weight.assign(0)
        step(function)
        moved.append(weight.numpy())
    assert_allclose(moved, [-1, -1, -1.9], rtol=1e-6)
    assert step.experimental_get_tracing_count() == 2
    assert first == second and hash(first) == hash(second) and len({first, second}) == 1


@pytest.mark.parametrize("order", ["abababab", "abbaabba", "aaabbbba"])
def test_two_models_have_a_window_each(loop, order):
    function, (a, b) = sgdm(1, gradient_accumulation_count=2), weights("ab")
    updates = {"a": loop.build(function, [a]), "b": loop.build(function, [b])}
    loop.start()
    for name in order:
        updates[name]({"a": 1, "b": 3}[name])
    assert_allclose(loop.read([a, b]), [-2.9, -8.7], rtol=1e-6)


def test_two_keras_models_have_a_window_each():
    optimizer, models = sgd(1.0, gradient_accumulation_count=2).keras_optimizer(), []
    for _ in range(2):
        models.append(keras.Sequential([keras.Input([1]), keras.layers.Dense(1, use_bias=False)]))
        models[-1].set_weights([np.zeros((1, 1))])
        models[-1].compile(optimizer=optimizer, loss=lambda _, output: tf.reduce_mean(output))
    for model in models * 4:
        model.train_on_batch(np.ones((1, 1)), np.ones((1, 1)))
    assert [model.get_weights()[0].item() for model in models] == [-2, -2]


@pytest.mark.parametrize("order", ["abababab", "babbaaab"])
def test_a_scale_that_one_model_changes_leaves_the_other_right(loop, order):
    function = sgd(1, gradient_accumulation_count=2, loss_scale={"initial": 4, "growth_interval": 1})
    a, b = weights("ab")
    updates = {"a": loop.build(function, [a]), "b": loop.build(function, [b])}
    loop.start()
    updates["a"](1), updates["a"](1)
    for name in order:
        updates[name](1)
    assert loop.read([a, b, function.metrics["loss_scale"]]) == [-3, -2, 128]


def test_two_models_weigh_their_own_micro_batches(loop):
    function, (a, b) = sgd(1, gradient_accumulation_count=2, outputs=("loss", "weight")), weights("ab")
    first, second = (loop.build(function, [weight], weight=tf.identity) for weight in (a, b))
    loop.start()
    first(1), second(2), first(3), second(8)
    assert_allclose(loop.read([a, b]), [-10 / 4, -68 / 10], rtol=1e-6)


def test_a_call_that_joins_two_models_ends_both_windows():
    function, (a, b), loop = sgd(1, gradient_accumulation_count=3), weights("ab"), Loop("eager")
    first, second, both = (loop.build(function, some) for some in ([a], [b], [a, b]))
    first(1), first(2), second(4), both(6)
    assert loop.read([a, b]) == [-3, -5]


@pytest.mark.parametrize("order", ["ababab", "abbaab", "aabbba"])
@pytest.mark.parametrize("style", ["eager", "function"])
def test_two_heads_share_a_window(style, order):
    function, (a, b), loop = sgd(1, gradient_accumulation_count=2), weights("ab"), Loop(style)
    updates = {"a": loop.build(function, [a], idle=[b]), "b": loop.build(function, [b], idle=[a])}
    for name in order:
        updates[name](2)
    assert loop.read([a, b]) == [-3, -3]


def test_two_heads_that_take_turns_in_a_graph_are_refused():
    with looping("graph") as loop:
        function, (a, b) = sgd(1, gradient_accumulation_count=2), weights("ab")
        loop.build(function, [a], idle=[b])
        with pytest.raises(ipu_optim.ConfigError, match=r"b has a gradient here, and had None .* zeros"):
            loop.build(function, [b], idle=[a])


def test_heads_that_only_a_tape_knows_of_share_their_trunks_window():
    function, (trunk, a, b), loop = sgd(1, gradient_accumulation_count=2), weights("tab"), Loop("eager")
    for head in a, b, b, a:
        loop.build(function, [trunk, head])(2)
    assert loop.read([trunk, a, b]) == [-4, -2, -2]


@pytest.mark.parametrize("style", ["eager", "function"])
def test_a_head_with_no_gradient_in_a_window_is_left_alone(style, skipping):
    function = adam(1, gradient_accumulation_count=2, weight_decay=0.1, skip_nonfinite=True)
    (a, b), loop = weights("ab"), Loop(style)
    first, second = loop.build(function, [a], idle=[b]), loop.build(function, [b], idle=[a])
    first(1), first(1)
    assert function.get_slot(b, "m") is None
    second(1), second(1)
    before = loop.read([b, function.get_slot(b, "m")])
    first(1), first(1)
    assert loop.read([b, function.get_slot(b, "m")]) == before
    assert_allclose(before[0], -1, rtol=1e-4)


@pytest.mark.representatives(3)
def test_a_weight_that_joins_takes_a_fresh_optimizers_steps(factory):
    (a, b, alone), loop, function = weights(["a", "b", "alone"]), Loop("eager"), factory(0.1)
    narrow, wide, fresh = loop.build(function, [a]), loop.build(function, [a, b]), loop.build(factory(0.1), [alone])
    for gradient in GRADIENTS:
        narrow(gradient)
    for gradient in GRADIENTS[:4]:
        wide(gradient), fresh(gradient)
    assert_allclose(b.numpy(), alone.numpy(), rtol=1e-6)


def adams(gradients):
    return reference.trained("adam", 0, zip(itertools.repeat(1), gradients))


@pytest.mark.representatives(1)
def test_a_weight_joins_adam_after_3000_updates(loop):
    function, (a, b) = adam(1), weights("ab")
    narrow, wide = loop.build(function, [a]), loop.build(function, [a, b])
    loop.start()
    for _ in range(3000 if loop.style != "eager" else 100):
        narrow(1)
    for steps in range(1, 21):
        wide(1)
        assert_allclose(loop.read([b]), [-steps], rtol=1e-4)


def test_a_weight_that_a_checkpoint_lacks_starts_fresh(tmp_path):
    (a, b), (a2, b2), first, second, loop = weights("ab"), weights("ab"), adam(1), adam(1), Loop("function")
    list(map(loop.build(first, [a]), GRADIENTS))
    path = tf.train.Checkpoint(a=a, b=b, optimizer=first).write(str(tmp_path / "state"))
    checkpoint = tf.train.Checkpoint(a=a2, b=b2, optimizer=second)
    checkpoint.read(path).assert_consumed()
    list(map(loop.build(second, [a2, b2]), GRADIENTS[:3]))
    assert_allclose(loop.read([a2, b2]), [adams([*GRADIENTS, *GRADIENTS[:3]]), adams(GRADIENTS[:3])], rtol=1e-4)


def test_restoring_fewer_weights_into_a_built_update_is_refused(tmp_path):
    (a, b), first, second, loop = weights("ab"), adam(1), adam(1), Loop("function")
    loop.build(first, [a])(1), loop.build(second, [a, b])(1)
    path = tf.train.Checkpoint(a=a, b=b, optimizer=first).write(str(tmp_path / "state"))
    with pytest.raises(RestoreError, match=r"bias correction.* Restore before"):
        tf.train.Checkpoint(a=a, b=b, optimizer=second).read(path).expect_partial()


@pytest.mark.representatives(1)
@pytest.mark.parametrize("way", ["checkpoint", "checkpoint_in_graph", "saver"])
def test_two_models_and_a_latecomer_resume_inside_their_windows(way, tmp_path):
    def run(calls, restore=None):
        with looping("function" if way == "checkpoint" else "graph") as loop:
            function, (a, b) = adam(1, gradient_accumulation_count=2, loss_scale=8), weights("ab")
            updates = {"a": loop.build(function, [a]), "b": loop.build(function, [b])}
            checkpoint, prefix = tf.train.Checkpoint(a=a, b=b, optimizer=function), str(tmp_path / calls)
            if not restore:
                loop.start()
            elif way == "saver":
                v1.train.Saver().restore(loop.session, restore)
            else:
                status = checkpoint.read(restore)
                status.run_restore_ops(loop.session) if loop.session else None
            for name, gradient in zip(calls, GRADIENTS[8 if restore else 0 :]):
                updates[name](gradient)
            path = v1.train.Saver().save(loop.session, prefix) if way == "saver" else checkpoint.write(prefix)
            return loop.read([a, b]), path

    resumed, _ = run("babb", restore=run("aaaaabbb")[1])
    mine = [GRADIENTS[[0, 1, 2, 3, 4, 9]], GRADIENTS[[5, 6, 7, 8, 10, 11]]]
    assert_allclose(resumed, [adams(each.reshape(3, 2).mean(1)) for each in mine], rtol=1e-4)


def test_a_head_that_replaces_the_only_one_that_trained_starts_fresh(tmp_path):
    (old, new), first, second, loop = weights(["old", "new"]), adam(1), adam(1), Loop("function")
    list(map(loop.build(first, [old]), GRADIENTS))
    path = tf.train.Checkpoint(old=old, optimizer=first).write(str(tmp_path / "state"))
    tf.train.Checkpoint(optimizer=second).read(path).expect_partial()
    list(map(loop.build(second, [new]), GRADIENTS[:3]))
    assert_allclose(new.numpy(), adams(GRADIENTS[:3]), rtol=1e-4)


def test_a_latecomer_to_an_optimizer_that_cannot_be_split_is_refused(scratch_registry):
    class Custom(v1.train.AdamOptimizer):
        def apply_gradients(self, *args, **kwargs):
            return super().apply_gradients(*args, **kwargs)

    function, (a, b), loop = ipu_optim.register("custom")(lambda rate: Custom(rate))(1), weights("ab"), Loop("eager")
    loop.build(function, [a])(1)
    with pytest.raises(ipu_optim.ConfigError, match="cannot get their own beta1_power, beta2_power"):
        loop.build(function, [a, b])(1)


def test_keras_heads_that_a_traced_step_does_not_know_are_refused_once_left_behind():
    optimizer, (trunk, a, b) = sgd(1.0, gradient_accumulation_count=2).keras_optimizer(), weights("tab")

    def traced(head):
        return tf.function(lambda: (optimizer.apply_gradients([(tf.ones([]), trunk), (tf.ones([]), head)]), None)[1])

    first, second = traced(a), traced(b)
    first(), second(), second()
    assert [weight.numpy() for weight in (trunk, a, b)] == [-1, -0.5, -0.5]
    first()
    with pytest.raises(tf.errors.InvalidArgumentError, match="built without b has closed a window"):
        second()


def test_an_eager_update_takes_a_checkpoint_with_fewer_weights(tmp_path):
    (a, b), first, second, loop = weights("ab"), adam(1), adam(1), Loop("eager")
    list(map(loop.build(first, [a]), GRADIENTS))
    path = tf.train.Checkpoint(a=a, b=b, optimizer=first).write(str(tmp_path / "state"))
    loop.build(second, [a, b])(5)
    tf.train.Checkpoint(a=a, b=b, optimizer=second).read(path).assert_consumed()
    list(map(loop.build(second, [a, b]), GRADIENTS[:3]))
    assert_allclose(loop.read([a, b]), [adams([*GRADIENTS, *GRADIENTS[:3]]), adams(GRADIENTS[:3])], rtol=1e-4)


def test_heads_that_wait_in_one_trace_each_begin_fresh():
    function, (a, b, c), loop = adam(1, gradient_accumulation_count=2), weights("abc"), Loop("function")
    for head in a, b, c:
        update = loop.build(function, [head], idle=[other for other in (a, b, c) if other is not head])
        list(map(update, [1, 1, 3, 3]))
    assert_allclose(loop.read([a, b, c]), [adams([1, 3])] * 3, rtol=1e-4)
