"""Loops, their queues, and the optimizers that are made for them."""

import gc
import threading

import numpy as np
import pytest
import tensorflow as tf

from ipu_optim import ipu
from tests.cpu.programs import Outfeed, plain, refused, run_pipeline, v1
from tests.harness import Runner, configure, train

optimizers = ipu.optimizers


def test_repeat_threads_its_values_and_reads_the_infeed(mode):
    with Runner(mode) as runner:
        infeed = runner.infeed({"x": np.float32([1, 2, 3, 4])})
        run = runner.compile(lambda: ipu.loops.repeat(2, lambda a, b, x: (a + x, b * x), [0.0, 1.0], infeed), 1)
        assert [list(run()), list(run())] == [[3, 2], [7, 12]]


@pytest.mark.parametrize(("limit", "expected"), [(None, 128), (3, 8)])
def test_while_loop(limit, expected, mode):
    def program():
        return ipu.loops.while_loop(lambda x: x < 100, lambda x: x * 2, [1], maximum_iterations=limit)

    with Runner(mode) as runner:
        assert runner.compile(program, 1)() == expected


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda: [], TypeError, "1 in all"),
        (lambda x: tf.cast(x, tf.int32), TypeError, "types that it takes"),
        (lambda x: (tf.no_op(), x), ValueError, "ops last"),
        (lambda x: None, ValueError, "returned None"),
    ],
)
def test_a_bad_body(body, error, message):
    with Runner("graph") as runner, refused(error, message):
        runner.compile(lambda: ipu.loops.repeat(2, body, [1.0]), 1)


def minimize(mode, optimizer, gradients, replicas=1, loop=ipu.loops.repeat):
    with Runner(mode) as runner:
        weight, infeed = tf.Variable(0.0), runner.infeed(np.float32(gradients))

        def body(x):
            return optimizer.minimize(weight * x, var_list=[weight])

        runner.compile(lambda: loop(len(gradients) // replicas, body, [], infeed), replicas)()
        return runner.read(weight)


@pytest.mark.parametrize(("method", "share"), [("sum", 1), ("mean", 0.5), ("running_mean", 0.5)])
def test_gradient_accumulation(method, share, mode):
    momentum = v1.train.MomentumOptimizer(1.0, 0.5)
    optimizer = optimizers.GradientAccumulationOptimizerV2(momentum, 2, reduction_method=method)
    assert minimize(mode, optimizer, [1, 3, 5, 7]) == -share * (4 + 0.5 * 4 + 12)


def test_gradient_accumulation_over_replicas():
    optimizer = optimizers.CrossReplicaGradientAccumulationOptimizerV2(v1.train.GradientDescentOptimizer(1.0), 2)
    assert minimize("graph", optimizer, [1, 3, 5, 7], replicas=2) == -8


def test_gradient_accumulation_needs_a_loop_that_it_divides(mode):
    optimizer = optimizers.GradientAccumulationOptimizerV2(v1.train.GradientDescentOptimizer(1.0), 2)
    with refused(tf.errors.FailedPreconditionError, "2 of the loop's 3 iterations"):
        minimize(mode, optimizer, [1, 1, 1])
    with refused(tf.errors.FailedPreconditionError, "only works in a loop"):
        minimize(mode, optimizer, [1], loop=lambda n, body, *_: body(1.0))
    with refused(tf.errors.FailedPreconditionError, "a pipeline accumulates by itself"):
        train(plain(optimizer), [[1, 1]], mode, count=2)


def test_gradients_are_mapped_per_micro_batch(mode):
    sgd = v1.train.GradientDescentOptimizer(1.0)
    optimizer = optimizers.MapGradientOptimizer(sgd, lambda gradient, value: tf.minimum(gradient, 2.0) + value)
    assert train(plain(optimizer), [[1, 5]], mode, count=2, initial=[10]).w == 10 - (1 + 10) - (2 + 10)


def test_an_outfeed_is_enqueued_from_one_place():
    outfeed = Outfeed()
    with Runner("graph") as runner:
        with refused(ValueError, "Build the program before"):
            outfeed.dequeue()
        with refused(ValueError, "one place only"):
            runner.compile(lambda: [outfeed.enqueue(1.0), outfeed.enqueue(2.0)], 1)


def test_dequeuing_empties_an_outfeed(mode):
    with Runner(mode) as runner:
        every, last = Outfeed(), Outfeed(ipu.ipu_outfeed_queue.IPUOutfeedMode.LAST)
        runner.compile(lambda: ipu.loops.repeat(3, lambda x: (x + 1, every.enqueue([x, x]), last.enqueue(x)), [0]), 1)()
        assert [runner.read(every.dequeue())[0].tolist() for _ in range(2)] == [[0, 1, 2], []]
        assert runner.read(last.dequeue()) == 2
        with refused(tf.errors.FailedPreconditionError, "no last value"):
            runner.read(last.dequeue())


def test_another_thread_reads_whole_rounds_while_the_program_runs():
    configure(2)
    outfeed, rounds, finished = Outfeed(), [], threading.Event()

    def read():
        while not finished.wait(0.001):
            rounds.extend(outfeed)

    @tf.function(jit_compile=True)
    def program():
        for step in tf.range(200):
            outfeed.enqueue(2 * step + ipu.replication_ops.replication_index())

    assert outfeed.dequeue() == []
    reader = threading.Thread(target=read)
    reader.start()
    try:
        ipu.ipu_strategy.IPUStrategy().run(program)
    finally:
        finished.set()
        reader.join()
    assert np.array([*rounds, *outfeed]).tolist() == np.arange(400).reshape(200, 2).tolist()


@pytest.mark.representatives(3)
@pytest.mark.parametrize(("replicas", "dtype"), [(1, tf.float32), (2, tf.float32), (2, tf.float16)])
@pytest.mark.parametrize("arithmetic", ["cpu", "ipu"])
def test_a_nested_compiled_function_may_use_the_feeds(replicas, dtype, arithmetic, request):
    if arithmetic == "ipu":
        request.getfixturevalue("ipu_arithmetic")
    configure(replicas)
    strategy = ipu.ipu_strategy.IPUStrategy()
    with strategy.scope():
        batches, outfeed = iter(tf.data.Dataset.range(8).map(lambda x: tf.cast(x, dtype))), Outfeed()

    @tf.function(jit_compile=True)
    def step(index, batches):
        x = tf.function(lambda x: 3 * x, jit_compile=True)(next(batches))
        if index % 2 == 1:
            outfeed.enqueue(x)

    @tf.function(jit_compile=True)
    def program(batches):
        for index in tf.range(4):
            step(index, batches)

    strategy.run(program, [batches])
    expected = 3 * np.arange(4 * replicas).reshape(4, replicas)[1::2]
    assert outfeed.dequeue().numpy().ravel().tolist() == expected.ravel().tolist()


def test_an_infeed_is_started_and_restarted_by_its_initializer():
    configure(1)
    infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(tf.data.Dataset.from_tensor_slices([1, 2, 3]))
    strategy = ipu.ipu_strategy.IPUStrategy()
    program = tf.function(lambda: ipu.loops.repeat(2, lambda total, x: total + x, [0], infeed))
    with refused(tf.errors.FailedPreconditionError, "infeed_queue.initializer"):
        strategy.run(program)
    for _ in range(2):
        infeed.initializer  # noqa: B018
        assert strategy.run(program) == 3
        infeed.deleter  # noqa: B018
    with refused(tf.errors.NotFoundError, "not started"):
        infeed.deleter  # noqa: B018


def test_an_infeed_in_a_graph_is_deleted_once():
    with Runner("graph") as runner:
        infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(tf.data.Dataset.from_tensors(1.0))
        runner.session.run(infeed.initializer)
        runner.session.run(infeed.deleter)
        with refused(tf.errors.NotFoundError, "not started"):
            runner.session.run(infeed.deleter)


def test_an_infeed_serves_one_number_of_replicas(mode):
    with Runner(mode) as runner:
        infeed = runner.infeed(np.arange(8, dtype=np.float32))

        def on_shard(shard):
            def add(total, x):
                with ipu.scopes.ipu_shard(shard):
                    return total + x

            return runner.compile(lambda: ipu.loops.repeat(2, add, [0.0], infeed), 2)

        two_replicas, one_replica = on_shard(0), on_shard(1)
        assert one_replica() == 1
        with refused(tf.errors.FailedPreconditionError, "another number of replicas"):
            two_replicas()
        assert one_replica() == 5


@pytest.mark.representatives(1)
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_failed_assertion_is_an_internal_error(mode, replicas):
    with Runner(mode) as runner:
        infeed = runner.infeed(np.float32([1] * replicas + [2] * (replicas - 1) + [-7]))

        def checked(total, x):
            with tf.control_dependencies([tf.debugging.assert_positive(x, message="a price")]):
                return total + x

        run = runner.compile(lambda: ipu.loops.repeat(1, checked, [0.0], infeed), replicas)
        assert run() == 1
        with pytest.raises(tf.errors.InternalError, match=r"(?s)a price.*-7"):
            run()


def test_the_iteration_counter_is_that_of_the_innermost_loop(mode):
    counter = ipu.internal_ops.get_current_iteration_counter

    def outer(digits):
        return ipu.loops.repeat(2, lambda digits: 10 * digits + counter(), [10 * digits + 5 + counter()])

    with Runner(mode) as runner:
        run = runner.compile(lambda: counter() + ipu.loops.repeat(2, outer, [0]), 1)
        assert [run(), run()] == [501601, 501601]


def test_the_iteration_counter_starts_again_in_each_window_of_a_pipeline(mode):
    counter = ipu.internal_ops.get_current_iteration_counter
    stages = [lambda x: counter(), lambda first: (first, tf.cond(first > 0, counter, lambda: 9))]
    first, second = run_pipeline(mode, lambda _: stages, count=3, repeat_count=2)
    assert (first.tolist(), second.tolist()) == ([0, 1, 2] * 2, [9, 1, 2] * 2)


def test_a_program_outlives_its_queues():
    def build():
        infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(tf.data.Dataset.from_tensors(2.0).repeat())
        infeed.initializer  # noqa: B018
        queues.extend([infeed, ipu.ipu_outfeed_queue.IPUOutfeedQueue()])

    def program():
        return ipu.loops.repeat(3, lambda total, x: [total + x, queues[1].enqueue(x)], [0.0], queues[0])

    queues, strategy, traced = [], ipu.ipu_strategy.IPUStrategy(), tf.function(program, autograph=False)
    build(), configure(1)
    assert strategy.run(traced) == 6
    queues.clear()
    gc.collect()
    assert strategy.run(traced) == 6
