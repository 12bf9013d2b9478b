"""What a pipeline computes."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.keras.optimizer_v2 import gradient_descent

from ipu_optim import ipu
from tests.cpu.programs import Outfeed, identity, pipelining, plain, refused, run_pipeline, scaled, v1
from tests.harness import SEQUENTIAL, Runner, train

Schedule = pipelining.PipelineSchedule


@pytest.mark.representatives(1)
@pytest.mark.parametrize(("schedule", "method"), list(zip(Schedule, ["sum", "mean", "running_mean"])))
def test_training_matches_numpy(schedule, method, mode):
    random = np.random.RandomState(0)
    x, y, a, b = (random.randn(*shape).astype("f") for shape in [(16, 5, 3), (16, 5, 2), (3, 4), (4, 2)])
    with Runner(mode) as runner:
        first, second = tf.Variable(a), tf.Variable(b)
        infeed, outfeed = runner.infeed((x, y)), Outfeed()
        stages = [lambda x, y: (tf.tanh(x @ first), y), lambda h, y: tf.reduce_sum((h @ second - y) ** 2) / 2]
        options = {"repeat_count": 2, "pipeline_schedule": schedule, "reduction_method": method}
        function = plain(v1.train.MomentumOptimizer(0.01, 0.5))
        queues = {"infeed_queue": infeed, "outfeed_queue": outfeed}
        run = runner.compile(
            lambda: pipelining.pipeline(stages, 4, optimizer_function=function, **queues, **options), 2
        )
        run(), run()
        (losses,), weights = runner.read([outfeed.dequeue(), [first, second]])

    expected, velocities = [], [0, 0]
    for xs, ys in zip(x.reshape(4, 20, 3), y.reshape(4, 20, 2)):
        hidden = np.tanh(xs @ a)
        error = hidden @ b - ys
        expected += list((error**2).reshape(4, -1).sum(1) / 2)
        gradients = [xs.T @ (error @ b.T * (1 - hidden**2)), hidden.T @ error]
        velocities = [0.5 * v + g / (1 if method == "sum" else 4) for v, g in zip(velocities, gradients)]
        a, b = a - 0.01 * velocities[0], b - 0.01 * velocities[1]
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    np.testing.assert_allclose(weights[0], a, atol=1e-5)
    np.testing.assert_allclose(weights[1], b, atol=1e-5)


def test_inference_takes_inputs_and_then_a_dict_as_keywords(mode):
    def stages(_):
        return [lambda offset, b, a: offset + a - b, lambda x: {"double": 2 * x}]

    data = {"a": np.float32([5, 7]), "b": np.float32([1, 2])}
    assert run_pipeline(mode, stages, data, count=2, inputs=[10.0])["double"].tolist() == [28, 30]


def test_concurrent_stages(mode):
    def stages(_):
        return [[lambda x: x + 1, lambda x: x * 10], lambda a, b: a + b]

    assert run_pipeline(mode, stages, count=2, device_mapping=[[0, 1], 1]).tolist() == [1, 12]


@pytest.mark.parametrize(
    ("dtype", "expected"), [(None, np.nan), (tf.float32, -160000), (lambda variable: np.float32, -160000)]
)
def test_the_accumulator_has_the_variables_dtype_unless_told(dtype, expected, mode):
    class Shrinking(v1.train.GradientDescentOptimizer):
        def apply_gradients(self, grads_and_vars):
            return super().apply_gradients([(tf.cast(g / 16, v.dtype), v) for g, v in grads_and_vars])

    result = train(
        plain(Shrinking(1)), [[40000] * 4], mode, count=4, dtype=tf.float16, gradient_accumulation_dtype=dtype
    )
    np.testing.assert_equal(result.w * 16, expected)  # The harness makes an overflow NaN.


@pytest.mark.representatives(3)
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[0, 1, 0, 0], [0, 1, 2, 3]]),
        ({"outfeed_mask": [True, False]}, [[0, 1, 2, 3]]),
        ({"outfeed_loss": True}, [0, 1, 0, 0]),
        ({"accumulate_outfeed": True, "reduction_method": "mean"}, [[1, 2.5], [1, 5]]),
        ({"accumulate_outfeed": True, "outfeed_loss": True}, [1, 0]),
        ({"outfeed_mode": ipu.ipu_outfeed_queue.IPUOutfeedMode.LAST}, [0, 3]),
    ],
)
def test_outfeed_options(options, expected, mode):
    def stages(w):
        return [lambda x: (w * x, x), identity]

    outfed = run_pipeline(mode, stages, count=2, repeat_count=2, optimizer_function=plain(), **options)
    assert np.array(outfed).tolist() == expected


def test_an_accumulated_outfeed_can_be_wider(mode):
    options = {"count": 2, "accumulate_outfeed": True, "accumulate_outfeed_dtype": tf.float32}
    (total,) = run_pipeline(mode, lambda _: [identity, identity], np.float16([40000, 40000]), **options)
    assert total.tolist() == [80000]


def test_a_mean_is_taken_in_the_accumulators_precision():
    class Widening(v1.train.GradientDescentOptimizer):
        def apply_gradients(self, grads_and_vars):
            return super().apply_gradients([(tf.cast(g * 2**24, v.dtype), v) for g, v in grads_and_vars])

    options = {"dtype": tf.float16, "gradient_accumulation_dtype": tf.float32, "reduction_method": "mean"}
    assert train(plain(Widening(1)), [[2**-24] * 4], "graph", count=4, **options).w == -1


def test_the_update_sees_the_last_micro_batch(mode):
    def function(loss, rate):
        return plain(v1.train.GradientDescentOptimizer(rate))(loss)

    assert train(function, [[1, 1]], mode, count=2, extra=[np.float32([5, 0.25])]).w == -0.5


def test_batch_serialization_multiplies_the_count(mode):
    options = {"batch_serialization_iterations": 2, "optimizer_function": plain()}
    (losses,) = run_pipeline(mode, scaled, np.ones(8, "f"), count=2, ipus=1, runs=2, **options)
    assert losses.tolist() == [1] * 4 + [-3] * 4


@pytest.mark.parametrize("source", ["variables", "tape"])
def test_optimizer_v2(source, mode):
    with Runner(mode) as runner:
        weight, optimizer = tf.Variable(1.0), gradient_descent.SGD(0.5)

        def program():
            with tf.GradientTape() as tape:
                function = plain(optimizer, **{source: tape if source == "tape" else [weight]})
                return pipelining.pipeline(
                    scaled(weight), 4, inputs=[2.0], optimizer_function=function, outfeed_mask=[True]
                )

        runner.compile(program, 2)()
        assert runner.read(weight) == -3


def test_arguments_reach_the_optimizers_methods(mode):
    with Runner(mode) as runner:
        trained, frozen, step = tf.Variable(1.0), tf.Variable(1.0), tf.Variable(0, trainable=False)
        function = plain(compute_gradients_args=([trained],), apply_gradients_kwargs={"global_step": step})
        stages = [lambda: 2 * trained, lambda x: x + frozen]
        options = {"repeat_count": 3, "optimizer_function": function, "outfeed_mask": [True]}
        runner.compile(lambda: pipelining.pipeline(stages, 4, **options), 2)()
        assert runner.read([trained, frozen, step]) == [-23, 1, 3]


def test_a_stage_is_differentiated_as_a_whole():
    """So a variable behind another output has a zero gradient, and only one in no stage has none."""
    seen = {}

    class Watching(v1.train.GradientDescentOptimizer):
        def apply_gradients(self, grads_and_vars):
            seen.update((v.op.name, g is not None) for g, v in grads_and_vars)
            return super().apply_gradients(grads_and_vars)

    def stages(w):
        v1.get_variable("unused", [])
        return [lambda x: w * x, lambda x: (x, x * v1.get_variable("metric", initializer=3.0))]

    _, metric = run_pipeline("graph", stages, np.float32([1, 1]), runs=2, optimizer_function=plain(Watching(0.5)))
    assert seen == {"w": True, "metric": True, "unused": False}
    assert metric.tolist() == [3, 1.5]


def test_a_count_that_is_known_only_at_run_time():
    with Runner("graph") as runner:
        count, weight = v1.placeholder(tf.int32, []), tf.Variable(0.0)
        options = {"optimizer_function": plain(), "outfeed_mask": [True], "inputs": [1.0]}
        with ipu.scopes.ipu_scope("/device:IPU:0"):
            op = ipu.ipu_compiler.compile(lambda n: pipelining.pipeline(scaled(weight), n, **options), [count])
        runner.compile(tf.no_op, 2)
        runner.session.run(op, {count: 8})
        with refused(tf.errors.InternalError, "needs a positive multiple of 4. Use 8"):
            runner.session.run(op, {count: 6})
        assert runner.read(weight) == -8


def test_a_dataset_that_runs_dry(mode):
    with refused(tf.errors.InvalidArgumentError, "ran out"):
        run_pipeline(mode, scaled, np.ones(3, "f"), count=4)


def test_stages_are_traced_once_into_a_graph_that_does_not_grow_with_the_counts():
    def build(count):
        calls = []
        with Runner("graph") as runner:
            weight = tf.Variable(1.0)
            stages = [lambda: calls.append(1) or weight * 2, lambda x: x]
            options = {"optimizer_function": plain(), "outfeed_mask": [True], "pipeline_schedule": SEQUENTIAL}
            runner.compile(lambda: pipelining.pipeline(stages, count, repeat_count=count, **options), 2)
            library = runner.session.graph.as_graph_def().library
        return len(calls), sum(len(function.node_def) for function in library.function)

    assert build(2) == build(1000)
    assert build(2)[0] == 1


def test_each_stage_starts_with_fresh_name_scopes():
    def stage(name):
        def run(x):
            with tf.name_scope("block"):
                weight = tf.Variable(2.0, name=name)
            names.append(weight.name)
            return x * weight

        return run

    names = []
    assert run_pipeline("graph", lambda _: [stage("a"), stage("b")], count=2).tolist() == [0, 4]
    assert names == ["block/a:0", "block/b:0"]


@pytest.mark.parametrize(("noise", "in_flight"), [(lambda: 1.0, 4), (lambda: tf.random.uniform([]), 1)])
def test_micro_batches_overlap_only_where_order_cannot_matter(noise, in_flight):
    with Runner("graph") as runner:
        stages = [lambda: tf.constant(2.0), lambda x: x * noise()]
        runner.compile(lambda: pipelining.pipeline(stages, 8, outfeed_queue=Outfeed()), 2)
        nodes = [node for function in runner.session.graph_def.library.function for node in function.node_def]
    assert max(node.attr["parallel_iterations"].i for node in nodes if node.op.endswith("While")) == in_flight
