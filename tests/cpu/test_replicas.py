"""Replicas in one process."""

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import IpuWarning, ipu
from tests.cpu.programs import Outfeed, identity, on_replicas, plain, refused, run_pipeline, scaled, v1
from tests.harness import Runner, configure, train

ops = ipu.cross_replica_ops


@pytest.mark.representatives(2)
@pytest.mark.parametrize(
    ("mapping", "ipus", "shape"),
    [([0, 1], 2, [2]), ([0, 1, 2], 8, [2, 2]), ([0, 0], 4, [2, 4]), ([0, 1, 0], 4, [2, 2])],
)
def test_spare_ipus_become_replicas_that_take_elements_in_turn(mapping, ipus, shape, mode):
    (outfed,) = run_pipeline(mode, lambda _: [identity] * len(mapping), count=2, ipus=ipus, device_mapping=mapping)
    assert outfed.tolist() == np.arange(np.prod(shape)).reshape(shape).tolist()


def test_the_last_value_has_a_replica_axis(mode):
    last = ipu.ipu_outfeed_queue.IPUOutfeedMode.LAST
    assert run_pipeline(mode, scaled, count=3, ipus=4, outfeed_mode=last).tolist() == [4, 5]


def test_reductions(mode):
    def function(x):
        index = ipu.replication_ops.replication_index()
        return [ops.cross_replica_sum(x), ops.cross_replica_mean(x), ops.cross_replica_sum(x, 2), index]

    outfed = on_replicas(mode, function, [1, 2, 4, 9], 4)
    assert [x[0].tolist() for x in outfed] == [[16] * 4, [4] * 4, [3, 3, 13, 13], [0, 1, 2, 3]]


def test_a_float16_mean_does_not_overflow(mode):
    outfed = on_replicas(mode, lambda x: ops.cross_replica_mean(tf.cast(x, tf.float16)), [40000, 48000], 2)
    assert outfed.tolist() == [[44000, 44000]]


def test_the_gradient_of_a_sum_is_a_sum_and_a_mean_has_none(mode):
    outfed = on_replicas(mode, lambda x: tf.gradients(ops.cross_replica_sum(x * x), x, x)[0], [1, 2], 2)
    assert outfed.tolist() == [[2 * 1 * 3, 2 * 2 * 3]]
    with pytest.raises(Exception, match="cross_replica_mean has none"):
        on_replicas(mode, lambda x: tf.gradients(ops.cross_replica_mean(x), x)[0], [1, 2], 2)


def test_a_group_size_must_divide_the_replicas(mode):
    with refused(tf.errors.InvalidArgumentError, "does not divide the 4 replicas"):
        on_replicas(mode, lambda x: ops.cross_replica_sum(x, 3), [1, 2, 3, 4], 4)


def test_each_replica_takes_its_own_branch(mode):
    assert on_replicas(mode, lambda x: tf.cond(x > 1, lambda: x * 10, lambda: -x), [1, 2], 2).tolist() == [[-1, 20]]


def test_a_reduction_in_a_branch_needs_replicas_that_agree(mode):
    def branching(agree):
        return lambda x: tf.cond(agree(x > 0), lambda: ops.cross_replica_sum(x), lambda: x)

    assert on_replicas(mode, branching(ops.assume_equal_across_replicas), [1, 2], 2).tolist() == [[3, 3]]
    with pytest.warns(IpuWarning, match="replicas may disagree"):
        on_replicas(mode, branching(tf.identity), [1, 2], 2)


def test_cross_replica_optimizer_averages():
    optimizer = ipu.optimizers.CrossReplicaOptimizer(v1.train.GradientDescentOptimizer(1.0))
    assert train(plain(optimizer), [[1, 2, 3, 6]], "graph", count=2, replicas=2).w == -(1 + 3 + 2 + 6) / 2


def test_drift_is_reported_by_name():
    class ReducingOne(v1.train.GradientDescentOptimizer):
        def apply_gradients(self, grads_and_vars):
            pairs = [(ops.cross_replica_mean(g) if "kept" in v.name else g, v) for g, v in grads_and_vars]
            return super().apply_gradients(pairs)

    with pytest.warns(IpuWarning, match="each updates astray:0 from") as caught:
        result = train(plain(ReducingOne(1.0)), [[1, 3, 1, 3]] * 2, "graph", replicas=2, names=["kept", "astray"])
    assert len([w for w in caught if w.category is IpuWarning]) == 1
    assert result.weights == [-4, -2]


def test_under_a_strategy_stock_optimizers_sum_over_replicas():
    assert train(plain(), [[1, 3]], "function", replicas=2).w == -4
    averaging = ipu.optimizers.CrossReplicaOptimizer(v1.train.GradientDescentOptimizer(1.0))
    assert train(plain(averaging), [[1, 3]], "function", replicas=2).w == -4


def test_state_stays_with_its_replica_until_the_host_assigns(mode):
    with Runner(mode) as runner:
        total = tf.Variable(0.0, trainable=False)
        infeed, outfeed = runner.infeed(np.float32([1, 10] * 3)), Outfeed()
        run = runner.compile(lambda: ipu.loops.repeat(1, lambda x: outfeed.enqueue(total.assign_add(x)), [], infeed), 2)
        run(), run()
        runner.read(total.assign(100.0))
        run()
        assert runner.read(outfeed.dequeue()).tolist() == [[1, 10], [2, 20], [101, 110]]


def test_an_accumulation_window_may_span_runs(mode):
    with Runner(mode) as runner:
        weight, infeed = tf.Variable(0.0), runner.infeed(np.float32([1, 2, 3, 10]))
        optimizer = ipu_optim.sgd(1.0, gradient_accumulation_count=2).optimizer()
        run = runner.compile(lambda: ipu.loops.repeat(1, lambda x: optimizer.minimize(weight * x), [], infeed), 2)
        run(), run()
        assert runner.read(weight) == -4


def test_a_failed_run_leaves_whole_rounds_in_the_outfeed(mode):
    with Runner(mode) as runner:
        infeed, outfeed = runner.infeed(np.float32([1, 2, 3])), Outfeed()
        run = runner.compile(lambda: ipu.loops.repeat(1, outfeed.enqueue, [], infeed), 2)
        run()
        with refused(tf.errors.InvalidArgumentError, "ran out"):
            run()
        assert runner.read(outfeed.dequeue()).tolist() == [[1, 2]]


def test_shards_count_towards_a_replica(mode):
    def function(x):
        with ipu.scopes.ipu_shard(1):
            return ops.cross_replica_sum(1.0)

    assert on_replicas(mode, function, [0] * 4, 4).tolist() == [[2, 2]]


def test_a_new_configuration_changes_the_replicas():
    count = tf.function(lambda: ops.cross_replica_sum(1))
    strategy = ipu.ipu_strategy.IPUStrategy()
    for ipus in (2, 4):
        configure(ipus)
        assert strategy.run(count) == ipus == ipu.utils.get_num_of_ipus_in_device("/device:IPU:0")


def test_a_collective_runs_once_for_all_replicas():
    def function(x):
        keys = {"group_size": 1, "group_key": 7001, "instance_key": 7001, "ordering_token": []}
        return tf.raw_ops.CollectiveReduceV2(input=x, merge_op="Add", final_op="Id", **keys)

    assert on_replicas("graph", function, [[1], [2]], 2).tolist() == [[[1], [1]]]
