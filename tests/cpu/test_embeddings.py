"""A frequent token's gradient keeps growing, although its embedding has 16 bits."""

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import ipu
from tests.cpu.programs import pipelining, plain, v1
from tests.harness import SEQUENTIAL, Runner

pytestmark = pytest.mark.usefixtures("no_compile_check")  # Most tables are bfloat16, which stops counting sooner.

LOOKUPS = 4096
LOOKUP = {
    "gather": tf.gather,
    "embedding_lookup": ipu.embedding_ops.embedding_lookup,
    "tied": lambda table, ids: tf.gather(table, ids) + 0 * tf.reduce_sum(table),
}


class Recorder(v1.train.GradientDescentOptimizer):
    """Keeps the accumulated gradient in place of applying it."""

    def __init__(self):
        super().__init__(1.0)
        self.gradient = tf.Variable(tf.zeros([2, 1]), trainable=False)

    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        ((gradient, _),) = grads_and_vars
        return tf.group(self.gradient.assign(tf.cast(gradient, tf.float32)))


def loss(table, count, lookup="gather"):
    """Each lookup gives row 1 a gradient of 2**-12, which stops counting at 1/16 in bfloat16 and 1/2 in float16."""
    rows = LOOKUP[lookup](table, tf.ones([LOOKUPS // count], tf.int32))
    return tf.reduce_sum(tf.cast(rows, tf.float32)) / LOOKUPS


def pipeline(table, count, lookup="gather", **options):
    stages = [lambda: loss(table, count, lookup), lambda x: x]
    options = {"gradient_accumulation_count": count, "pipeline_schedule": SEQUENTIAL, **options}
    return pipelining.pipeline(stages, outfeed_mask=[True], **options)


@pytest.mark.parametrize("count", [1, 4, 64])
def test_a_factory_with_master_weights_takes_the_whole_step(mode, count):
    with Runner(mode) as runner:
        table = tf.Variable(tf.zeros([2, 1], tf.bfloat16))
        function = ipu_optim.sgd(1.0, gradient_accumulation_count=count, master_weights=True, reduction="sum")
        runner.compile(lambda: pipeline(table, count, **function.pipeline_kwargs), 2)()
        assert np.float32(runner.read(table)).tolist() == [[0], [-1]]


@pytest.mark.representatives(3)
@pytest.mark.parametrize("pipelined", [True, False])
@pytest.mark.parametrize(
    ("dtype", "accumulator", "method", "lookup"),
    [
        (tf.bfloat16, tf.float32, "SUM", "gather"),
        (tf.bfloat16, tf.float32, "MEAN", "embedding_lookup"),
        (tf.bfloat16, tf.float32, "RUNNING_MEAN", "tied"),
        (tf.bfloat16, None, "RUNNING_MEAN", "gather"),
        (tf.float16, tf.float32, "SUM", "tied"),
    ],
)
def test_every_row_reaches_the_accumulator(pipelined, dtype, accumulator, method, lookup):
    count = 1 if dtype == tf.float16 else 2
    with Runner("graph") as runner:
        table, recorder = tf.Variable(tf.zeros([2, 1], dtype)), Recorder()

        def program():
            if pipelined:
                options = {"gradient_accumulation_dtype": accumulator, "reduction_method": method}
                return pipeline(table, count, lookup, optimizer_function=plain(recorder), **options)
            wrapper = ipu.optimizers.GradientAccumulationOptimizerV2(
                recorder, count, dtype=accumulator, reduction_method=method
            )
            return ipu.loops.repeat(count, lambda: wrapper.minimize(loss(table, count, lookup)))

        runner.compile(program, 2 if pipelined else 1)()
        assert runner.read(recorder.gradient).tolist() == [[0], [1 if method == "SUM" else 1 / count]]


def test_every_row_reaches_the_mean_over_replicas():
    with Runner("graph") as runner:
        table, recorder = tf.Variable(tf.zeros([2, 1], tf.bfloat16)), Recorder()
        runner.compile(lambda: ipu.optimizers.CrossReplicaOptimizer(recorder).minimize(loss(table, 1)), 2)()
        assert runner.read(recorder.gradient).tolist() == [[0], [1]]
