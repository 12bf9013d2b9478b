"""`optimizer()`, in programs with no pipeline."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from ipu_optim import ConfigWarning, adam, sgd, sgdm
from tests import registered

v1 = tf.compat.v1
factory = registered.factory


class Program:
    """Runs `step(*values)` in a session, eagerly, or under tf.function. Losses are callables, which all three take."""

    def __init__(self, style):
        self.style, self.session = style, None

    def run(self, step, *columns):
        rows = list(zip(*(np.float32(column) for column in columns)))
        if self.style.startswith("graph"):
            inputs = [v1.placeholder(tf.float32, value.shape) for value in rows[0]]
            op = step(*inputs)
            self.session.run(v1.global_variables_initializer())
            for row in rows:
                self.session.run(op, dict(zip(inputs, row)))
        else:
            call = tf.function(lambda *row: (step(*row), None)[1]) if self.style == "function" else step
            for row in rows:
                call(*map(tf.constant, row))

    def read(self, values):
        return self.session.run(values) if self.session else tf.nest.map_structure(lambda v: v.numpy(), values)


@pytest.fixture(params=["graph", "graph_v1_control_flow", "eager", "function"])
def program(request):
    program = Program(request.param)
    with contextlib.ExitStack() as stack:
        if request.param.startswith("graph"):
            stack.enter_context(tf.Graph().as_default())
            program.session = stack.enter_context(v1.Session())
        if request.param == "graph_v1_control_flow":
            v1.disable_control_flow_v2()
            stack.callback(v1.enable_control_flow_v2)
        yield program


def test_minimize_skips_and_counts(program, skipping):
    weight, step = tf.Variable(0.0), tf.Variable(10, dtype=tf.int64, trainable=False)
    function = sgdm(lambda step: 1 - 0.5 * step, loss_scale={"initial": 512})
    program.run(lambda g: function.optimizer().minimize(lambda: g * weight, step), [1, np.inf, 1])
    assert_allclose(program.read([weight, step, function.metrics["loss_scale"]]), [-1.95, 12, 256], rtol=1e-6)


def test_compute_and_apply(program):
    a, b, frozen = tf.Variable(0.0), tf.Variable(0.0), tf.Variable(0.0)
    optimizer = sgd(1, loss_scale=1024, clip_norm=1).optimizer()

    def step(g):
        return optimizer.apply_gradients(optimizer.compute_gradients(lambda: g * (3 * a + 4 * b + frozen), [a, b]))

    program.run(step, [1])
    assert_allclose(program.read([a, b, frozen]), [-0.6, -0.8, 0], rtol=1e-6)


def test_a_tensor_loss(program):
    if program.style == "eager":
        pytest.skip("an eager tensor has no graph to differentiate")
    weight, optimizer = tf.Variable(0.0), sgd(1, loss_scale=8).optimizer()
    program.run(lambda g: optimizer.minimize(g * weight), [3])
    assert program.read(weight) == -3


def test_a_tape_of_ones_own(program):
    weight, function = tf.Variable(0.0), sgd(1, loss_scale=8)

    def step(g):
        optimizer = function.optimizer()
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(g * weight)
        return optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    program.run(step, [3])
    assert program.read(weight) == -3


def test_gradients_of_the_plain_loss_are_refused():
    with pytest.raises(ValueError, match="scale_loss"):
        sgd(1, loss_scale=8).optimizer().apply_gradients([(tf.constant(1.0), tf.Variable(0.0))])


def test_its_own_accumulation_forgets_a_bad_window(program, skipping):
    weight, step = tf.Variable(0.0), tf.Variable(0, trainable=False)
    function = sgd(1, gradient_accumulation_count=2, loss_scale={"initial": 64}, global_step=step)
    program.run(lambda g: function.optimizer().minimize(lambda: g * weight), [1, 3, np.nan, 1, 4, 6, 100])
    assert program.read([weight, step, function.metrics["skipped_steps"]]) == [-7, 2, 1]


def test_a_weighted_mean_and_a_supplied_rate(program):
    weight = tf.Variable(0.0)
    function = sgd(outputs=("loss", "weight", "learning_rate"), gradient_accumulation_count=2, loss_scale=8)

    def step(g, tokens, rate):
        return function.optimizer(weight=tokens, learning_rate=rate).minimize(lambda: g * weight)

    program.run(step, [4, 0, 5, 5], [1, 3, 0, 0], [2, 2, 2, 2])
    assert program.read(weight) == -2


@pytest.mark.parametrize("amsgrad", [False, True])
def test_adam_as_its_paper_has_it(amsgrad):
    weight, optimizer = (
        tf.Variable(0.0),
        adam(1, beta2=0.5, epsilon=0.1, amsgrad=amsgrad, epsilon_after_correction=True).optimizer(),
    )
    w = m = v = largest = 0
    for t, g in enumerate([0.5, -0.1, 0.02], 1):
        optimizer.apply_gradients([(tf.constant(g), weight)])
        m, v = 0.9 * m + 0.1 * g, 0.5 * v + 0.5 * g**2
        largest = max(largest, v) if amsgrad else v
        w -= m / (1 - 0.9**t) / (np.sqrt(largest / (1 - 0.5**t)) + 0.1)
    assert_allclose(weight.numpy(), w, rtol=1e-5)


def test_the_named_outputs_are_required():
    with pytest.raises(TypeError, match=r"optimizer\(weight=...\)"):
        sgd(1, outputs=("loss", "weight")).optimizer()


def test_a_variable_listed_twice_gets_the_sum():
    weight = tf.Variable(0.0)
    sgd(1, clip_value=2.5).optimizer().apply_gradients([(tf.constant(1.0), weight), (tf.constant(2.0), weight)])
    assert weight.numpy() == -2.5


@pytest.mark.representatives(5)
def test_sparse_and_missing_gradients_give_the_dense_answer(factory):
    def trained(lookup):
        table, unused = tf.Variable(np.float32([[1, 2], [3, 4], [5, 6]]), name="table"), tf.Variable(7.0)
        optimizer = factory(0.1, loss_scale=8, clip_norm=5, weight_decay=0.1).optimizer()
        for rows in ([0, 2, 0], [1, 1, 1], [2, 0, 2]):
            optimizer.minimize(lambda: tf.reduce_sum(lookup(table, rows) ** 2), var_list=[table, unused])  # noqa: B023
        assert unused.numpy() == 7
        return table.numpy()

    assert_allclose(trained(tf.gather), trained(lambda table, rows: tf.one_hot(rows, 3) @ table), rtol=1e-6)


def test_repeated_float16_rows_add_up_in_float32():
    table = tf.Variable(tf.zeros([2], tf.float16))
    gradient = tf.IndexedSlices(tf.fill([4], tf.constant(40000, tf.float16)), tf.constant([1, 1, 1, 1]))
    sgd(1e-4).optimizer().apply_gradients([(gradient, table)])
    assert table.numpy().tolist() == [0, -16]


@pytest.mark.representatives(1)
def test_state_survives_retracing_and_a_growing_set_of_weights(factory):
    def trained(wrap, grow):
        a, b, function = tf.Variable([1.0], name="a"), tf.Variable([2.0], name="b"), factory(0.1, moving_average=0.5)

        @wrap
        def step(g, both):  # A Python number, so that each call is a new trace.
            function.optimizer().minimize(lambda: g * (a + b), var_list=[a, b] if both else [a])

        for g, both in [(1.0, not grow), (-2.0, True), (3.0, True)]:
            step(g, both)
        shared = [variable for variable in function.variables() if "per_weight" not in variable.name]
        return [a.numpy(), function.get_slot(a, "average").numpy(), [len(shared)]]

    assert_allclose(trained(tf.function, grow=True), trained(lambda f: f, grow=False), rtol=1e-6)


def test_a_function_is_traced_once():
    weight, optimizer = tf.Variable(0.0), adam(0.1, loss_scale="dynamic", gradient_accumulation_count=2).optimizer()
    step = tf.function(lambda g: (optimizer.minimize(lambda: g * weight), None)[1])
    for g in range(4):
        step(tf.constant(float(g)))
    assert step.experimental_get_tracing_count() == 1


def test_one_function_serves_one_graph_after_another():
    function = sgdm(1, gradient_accumulation_count=2)
    for _ in range(2):
        with tf.Graph().as_default(), v1.Session() as session:
            weight = tf.Variable(0.0)
            op = function.optimizer().minimize(1 * weight)
            session.run(v1.global_variables_initializer())
            for _ in range(4):
                session.run(op)
            assert_allclose(session.run([weight, function.metrics["applied_steps"]]), [-2.9, 2], rtol=1e-6)


@contextlib.contextmanager
def graph_rewrite():
    with tf.Graph().as_default():
        try:
            yield v1.mixed_precision.enable_mixed_precision_graph_rewrite
        finally:
            v1.mixed_precision.disable_mixed_precision_graph_rewrite()


@pytest.mark.parametrize("theirs", ["dynamic", 64])
def test_the_graph_rewrite_scales_once(theirs):
    with graph_rewrite() as rewrite, v1.Session() as session:
        weight, step = tf.Variable(0.0), v1.train.create_global_step()
        optimizer = rewrite(sgdm(1, loss_scale=512, clip_norm=2).optimizer(), theirs)
        with pytest.warns(ConfigWarning, match="loss_scale is not used"):
            pairs = optimizer.compute_gradients(1 * weight)
            op = optimizer.apply_gradients(pairs, step)
        session.run(v1.global_variables_initializer())
        session.run(op), session.run(op)
        assert_allclose(session.run([pairs[0][0], weight, step]), [1, -2.9, 2], rtol=1e-6)


def test_the_graph_rewrite_with_a_weighted_mean():
    with graph_rewrite() as rewrite, v1.Session() as session:
        weight, g, tokens = tf.Variable(0.0), v1.placeholder(tf.float32, []), v1.placeholder(tf.float32, [])
        function = sgd(1, outputs=("loss", "weight"), gradient_accumulation_count=2)
        op = rewrite(function.optimizer(weight=tokens)).minimize(g * weight)
        session.run(v1.global_variables_initializer())
        session.run(op, {g: 4, tokens: 1}), session.run(op, {g: 0, tokens: 3})
        assert session.run(weight) == -1
