"""Replicas that write only shared values run in loops, and must give what one copy of the graph for each gives."""

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import ipu
from ipu_optim.cpu._engine import passes
from tests.cpu.programs import Outfeed, on_replicas
from tests.harness import Runner, configure, train

total, mean = ipu.cross_replica_ops.cross_replica_sum, ipu.cross_replica_ops.cross_replica_mean
index = ipu.replication_ops.replication_index


@pytest.fixture
def copied(monkeypatch):
    """Lists the replica counts for which the graph was copied."""
    counts, copy = [], passes.with_copied_variables

    def spy(library, replicas):
        counts.append(replicas)
        return copy(library, replicas)

    monkeypatch.setattr(passes, "with_copied_variables", spy)
    return counts


def a_value_that_becomes_own_in_a_loop(x, w, _):
    def body(i, a, b):
        return i + 1, b, total(a) + x

    return tf.while_loop(lambda i, *_: i < 3, body, [0, w + 1, w + 2])[1:]


def a_branch_that_writes(x, w, _):
    def write():
        w.assign_add(mean(x))
        return x * w

    return tf.cond(total(x) > 10, write, lambda: w + 0)


def a_read_on_each_side_of_a_write(x, w, _):
    read = tf.function(lambda y: y * w)
    before = read(x)
    w.assign(total(before))
    return before, read(x)


def a_loop_of_its_own_length(x, w, _):
    return tf.while_loop(lambda y: y < 20, lambda y: [y * 2 + w], [x])[0], total(x)


def a_gradient_through_a_loop_with_a_sum(x, w, _):
    y = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, total(y * w) * x), [0, x])[1]
    w.assign_sub(1e-4 * mean(tf.gradients(y, w)[0]))
    return y


def values_of_different_lengths(x, w, _):
    values = tf.range(x)
    return tf.reduce_sum(values * total(tf.reduce_sum(values)))


def groups_and_indices(x, w, _):
    w.assign(total(mean(x, 2) * tf.cast(index(), tf.float32)))
    return tf.function(lambda: total(index(), 2))(), total(w + 0), ipu.ops.all_to_all_op.all_gather(x, 4)


def a_lookup_with_a_shared_index(x, w, _):
    w.assign(tf.gather([3.0, 5.0, 7.0], tf.cast(total(x), tf.int32) % 3))
    return tf.gather(tf.stack([w, -w]), tf.cast(x, tf.int32) % 2)


def a_second_dequeue(x, w, infeed):
    return x, ipu.loops.repeat(1, lambda _, y: y, [0.0], infeed)


def an_own_write(x, w, _):
    return w.assign_add(x) + 0


def own_writes_in_calls_and_branches(x, w, _):
    read = tf.function(lambda: w * 2)
    before = read()
    tf.cond(total(w + 0) > 12, lambda: w.assign(-1.0) + 0, lambda: w.assign_sub(1.0) + 0)
    tf.while_loop(lambda i: i < 2, lambda i: [i + 1 + 0 * tf.cast(total(w.assign_add(x)), tf.int32)], [0])
    return before, read()


def an_own_update(x, w, _):
    tf.raw_ops.ResourceApplyGradientDescent(var=w.handle, alpha=1.0, delta=x)
    return w + 0


def a_write_in_a_branch_of_its_own(x, w, _):
    return tf.cond(x > 2, lambda: w.assign_add(1.0) + 0, lambda: w + 0)


def an_index_in_a_branch_of_its_own(x, w, _):
    return tf.cond(x > 2, index, lambda: -1)


SHARING = [
    a_value_that_becomes_own_in_a_loop,
    a_branch_that_writes,
    a_read_on_each_side_of_a_write,
    a_loop_of_its_own_length,
    a_gradient_through_a_loop_with_a_sum,
    values_of_different_lengths,
    groups_and_indices,
    a_lookup_with_a_shared_index,
    a_second_dequeue,
    an_own_write,
    own_writes_in_calls_and_branches,
]
COPYING = [an_own_update, a_write_in_a_branch_of_its_own, an_index_in_a_branch_of_its_own]


def results(body, mode):
    with Runner(mode) as runner:
        w = tf.Variable(1.0, trainable=False)
        infeed, outfeed = runner.infeed(np.arange(1, 33, dtype=np.float32)), Outfeed()
        run = runner.compile(lambda: ipu.loops.repeat(2, lambda x: outfeed.enqueue(body(x, w, infeed)), [], infeed), 4)
        run(), run()
        return tf.nest.flatten(runner.read([w, outfeed.dequeue()]))


@pytest.mark.representatives(2)
@pytest.mark.usefixtures("no_compile_check")
@pytest.mark.parametrize("body", SHARING + COPYING)
def test_loops_give_what_copies_give(body, mode, copied, monkeypatch):
    found = results(body, mode)
    assert (4 in copied) is (body in COPYING)
    monkeypatch.setattr(passes, "with_shared_variables", lambda *_: None)
    for ours, right in zip(found, results(body, mode)):
        np.testing.assert_allclose(ours, right, rtol=1e-6)
    assert 4 in copied


@pytest.mark.representatives(1)
@pytest.mark.parametrize("name", ipu_optim.available())
def test_a_factory_needs_no_copies(name, copied):
    options = {"loss_scale": "dynamic", "clip_norm": 1, "moving_average": 0.9, "outputs": ("loss", "weight")}
    gradients, tokens = np.random.default_rng(0).normal(size=(16, 2, 3)), np.arange(1, 17, dtype=np.float32)

    def trained(replicas):
        function = ipu_optim.get(name)(learning_rate=0.1, gradient_accumulation_count=8 // replicas, **options)
        arguments = {"initial": [np.ones((2, 3))], "replicas": replicas, "extra": [tokens]}
        return train(function, [gradients * 1e-3], "graph", **arguments).w

    np.testing.assert_allclose(trained(4), trained(1), rtol=1e-4)
    assert 4 not in copied


def test_each_replica_draws_its_own_numbers_and_a_seed_repeats_them(mode, copied):
    def draw():
        tf.random.set_seed(1)
        return on_replicas(mode, lambda _: tf.random.uniform([], seed=2), [0] * 8, 4)

    first = draw()
    assert len(np.unique(first)) == 8 and 4 not in copied
    np.testing.assert_array_equal(first, draw())


@pytest.mark.usefixtures("no_compile_check")
def test_each_replica_calls_the_host(mode):
    calls = []

    def note(value):
        calls.append(value)
        return value

    on_replicas(mode, lambda x: tf.ensure_shape(tf.numpy_function(note, [total(x)], tf.float32), []), [1, 2, 3, 4], 4)
    assert calls == [10] * 4


def graph_size(body, replicas):
    configure(replicas)
    with Runner("graph") as runner:
        w, infeed, outfeed = tf.Variable(1.0, trainable=False), runner.infeed(np.float32([1])), Outfeed()
        runner.compile(lambda: ipu.loops.repeat(1, lambda x: outfeed.enqueue(body(x, w, infeed)), [], infeed), replicas)
        library = runner.session.graph.as_graph_def().library
    return sum(1 + len(node.input) for function in library.function for node in function.node_def)


@pytest.mark.parametrize("body", [a_branch_that_writes, an_own_write])
def test_the_graph_does_not_grow_with_replicas_that_need_no_copies(body):
    assert graph_size(body, 2) == graph_size(body, 64)


def test_own_values_last_from_run_to_run_until_the_host_assigns(mode, copied):
    with Runner(mode) as runner:
        w, infeed, outfeed = tf.Variable([0.0, 0.0], trainable=False), runner.infeed(np.float32([1, 10] * 3)), Outfeed()
        body = lambda x: outfeed.enqueue(w.assign_add([x, -x]) + 0)  # noqa: E731
        run = runner.compile(lambda: ipu.loops.repeat(1, body, [], infeed), 2)
        run(), run()
        assert runner.read(w).tolist() == [2, -2]
        runner.read(w.assign([5.0, 0.0])), run()
        assert runner.read(outfeed.dequeue())[..., 0].tolist() == [[1, 10], [2, 20], [6, 15]]
    assert 2 not in copied


def test_the_graph_grows_linearly_with_replicas_that_drift():
    two, four, eight = (graph_size(an_own_update, replicas) for replicas in (2, 4, 8))
    assert eight - four == 2 * (four - two) > 0
