"""A model that is divided among IPUs with `ipu_shard`."""

import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import ipu
from tests.cpu.programs import v1
from tests.harness import Runner

get_sharding = ipu.sharding.get_sharding


@pytest.mark.representatives(2)
@pytest.mark.parametrize("kind", ["stock", "factory"])
def test_a_sharded_model_trains_on_the_replicas_that_are_left(kind, mode):
    with Runner(mode) as runner:
        first, second = tf.Variable(2.0), tf.Variable(3.0)
        infeed = runner.infeed([1.0, 3.0])
        if kind == "stock":
            inner = ipu.optimizers.CrossReplicaOptimizer(v1.train.GradientDescentOptimizer(0.5))
        else:
            inner = ipu_optim.sgd(0.5).optimizer()

        def step(x):
            with ipu.scopes.ipu_shard(0):
                x = first * x
            with ipu.scopes.ipu_shard(1):
                loss = second * x
            return ipu.sharded_optimizer.ShardedOptimizer(inner).minimize(loss, var_list=[first, second])

        runner.compile(lambda: ipu.loops.repeat(1, step, [], infeed), 4)()
        summed = 2 if kind == "stock" and mode == "function" else 1  # As under Graphcore's strategy.
        assert runner.read([first, second]) == [2 - 3 * summed, 3 - 2 * summed]


def test_gradients_and_colocated_ops_take_the_shard_of_their_op():
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [])
        with ipu.scopes.ipu_shard(1):
            y = tf.sin(x)
        with ipu.scopes.ipu_shard(0):
            (gradient,) = tf.gradients(y, x)
        with v1.colocate_with(y):
            beside = tf.constant(1.0)
        apart = beside + y
        assert [get_sharding(each.op) for each in (x, y, gradient, beside)] == [None, [1], [1], None]
        ipu.sharding.propagate_sharding(graph)
        assert [get_sharding(each.op) for each in (beside, apart)] == [[1], None]
        assert ipu.sharding.has_attr(y.op, "_XlaSharding") and not ipu.sharding.has_attr(x.op, "_XlaSharding")
        assert ipu.sharding.dependencies([apart]) == {x.op, y.op, beside.op, apart.op}
