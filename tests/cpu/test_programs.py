"""What counts as a program, and what it returns."""

import collections
import textwrap

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from ipu_optim import ipu
from tests.cpu.programs import Outfeed, refused, run_pipeline, v1
from tests.harness import Runner, configure
from tests.shared import python


@pytest.mark.representatives(1)
@pytest.mark.parametrize("draw", [lambda x: tf.nn.dropout(x, 0.5), lambda x: tf.random.normal([64], seed=0)])
def test_each_micro_batch_of_each_replica_has_its_own_mask_after_set_seed(draw):
    def masks():
        tf.random.set_seed(1)
        stages = [draw, lambda x: x]
        return run_pipeline("function", lambda _: stages, np.ones((16, 64), np.float32), count=4, ipus=8)

    try:
        first, second = masks(), masks()
    finally:
        tf.random.set_seed(None)
    assert len(np.unique(first.reshape(16, 64), axis=0)) == 16
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("lookup", [tf.gather, ipu.embedding_ops.embedding_lookup])
def test_rows_agree_with_the_table_that_is_returned_beside_a_train_op(lookup):
    with Runner("graph") as runner:
        steps = tf.Variable(0, trainable=False)

        def program():
            table = v1.get_variable("table", initializer=[[5.0], [7.0]])
            rows = lookup(table, tf.constant([0]))
            return rows, table, steps.assign_add(1), v1.train.GradientDescentOptimizer(1.0).minimize(rows)

        run = runner.compile(program, 1)
        assert [[np.ravel(x)[0] for x in run()] for _ in range(2)] == [[5, 5, 1], [4, 4, 2]]


OUTSIDE = {
    "cross_replica_sum": lambda: ipu.cross_replica_ops.cross_replica_sum(1.0),
    "cross_replica_mean": lambda: ipu.cross_replica_ops.cross_replica_mean(1.0),
    "replication_index": ipu.replication_ops.replication_index,
    "An outfeed queue": lambda: Outfeed().enqueue(1.0),
    "An infeed queue": lambda: ipu.ipu_infeed_queue.IPUInfeedQueue(tf.data.Dataset.from_tensors(1.0))._dequeue(),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_an_op_of_replicas_outside_a_program_is_refused(name):
    with tf.Graph().as_default():
        with ipu.scopes.ipu_scope("/device:IPU:0"):
            OUTSIDE[name]()
        configure(1)
        with pytest.raises(NotImplementedError, match=f"{name} is used on /device:IPU:0 outside a compiled program"):
            configure(2)
        with pytest.raises(NotImplementedError, match="has 2 IPUs"), tf.device("/device:IPU:0"):
            OUTSIDE[name]()
        OUTSIDE[name]()  # On the host.


def test_an_op_of_replicas_outside_a_program_is_refused_in_eager_mode():
    configure(2)
    with pytest.raises(NotImplementedError, match="outside a compiled program"), ipu.scopes.ipu_scope("/device:IPU:0"):
        ipu.cross_replica_ops.cross_replica_sum(1.0)


def test_a_scope_in_the_body_of_a_loop_places_the_program():
    def double(x):
        with ipu.scopes.ipu_scope("/device:IPU:0"):
            return 2 * x

    with Runner("graph") as runner:
        configure(1)
        assert runner.session.run(ipu.ipu_compiler.compile(lambda: ipu.loops.repeat(3, double, [1.0]))) == [8]


def test_an_estimators_spec_is_no_result():
    spec = collections.namedtuple("EstimatorSpec", "loss")
    with Runner("graph") as runner, pytest.raises(ValueError, match="estimator's spec"):
        runner.compile(lambda: [1.0, [spec(tf.constant(1.0))]], 1)


def test_a_dataset_from_a_function_is_returned_as_it_is():
    dataset = ipu.ipu_strategy.IPUStrategy().distribute_datasets_from_function(
        lambda context: tf.data.Dataset.range(5 * context.num_input_pipelines)
    )
    assert len(dataset) == 5


def test_graph_mode_with_no_explicit_graph():
    with context.graph_mode():
        try:
            configure(1)
            with tf.device("/device:IPU:0"):
                compiled = ipu.ipu_compiler.compile(lambda: v1.get_variable("w", initializer=2.0) * 3)
            with v1.Session() as session:
                session.run(v1.global_variables_initializer())
                assert session.run(compiled) == [6]
        finally:
            v1.reset_default_graph()


@pytest.mark.parametrize("program", [tf.no_op, lambda: None, lambda: [tf.no_op(), tf.no_op()]])
def test_a_program_that_does_nothing_needs_no_device(program):
    with Runner("graph") as runner:
        configure(1)
        assert runner.session.run(ipu.ipu_compiler.compile(program)) is None
        with refused(RuntimeError, "not on an IPU device"):
            ipu.ipu_compiler.compile(lambda: 1.0)


@pytest.mark.processes
def test_run_suggests_tf1(tmp_path):
    script = """
        import tensorflow.compat.v1 as tf
        from tensorflow.python import ipu

        infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(tf.data.Dataset.from_tensors(1.0))
        with tf.Session() as session:
            session.run(infeed.initializer)
    """
    (tmp_path / "a.py").write_text(textwrap.dedent(script))
    done = python("-m", "ipu_optim", "run", "a.py", cwd=tmp_path, check=False)
    assert done.returncode == 1
    assert done.stderr.endswith("Try: ipu-optim run --tf1 a.py\n")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("tf.get_variable", True),
        ("tf.train.AdamOptimizer", True),
        ("tf.train.Absent", False),
        ("1 / 0  # tf.Session()", False),
    ],
)
def test_which_failures_suggest_tf1(source, expected, tmp_path):
    from ipu_optim.cli._script import _looks_like_tensorflow_1

    (tmp_path / "a.py").write_text(source)
    with pytest.raises((AttributeError, ZeroDivisionError)) as caught:
        exec(source, {"tf": tf})
    assert _looks_like_tensorflow_1(caught.value, tmp_path / "a.py") == expected


def test_an_argument_of_an_outlined_function_is_no_constant(mode):
    with Runner(mode) as runner:
        table, flip = tf.Variable([[1.0, 2.0]]), [1, 0]
        with_closure = ipu.outlined_function(lambda x, row: tf.gather(tf.transpose(x, flip), row))
        assert runner.compile(lambda: with_closure(table, 1), 1)() == [2]
        with_argument = ipu.outlined_function(lambda x, order: tf.transpose(x, order))
        with refused(tf.errors.InvalidArgumentError, "'perm' must be known at compile time"):
            runner.compile(lambda: with_argument(table, flip), 1)()
