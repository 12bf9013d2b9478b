"""Host embeddings, against SGD in NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import ipu_optim
from ipu_optim import IpuWarning, ipu
from tests.cpu.programs import Outfeed, pipelining, refused, v1
from tests.harness import SEQUENTIAL, Runner

embeddings = ipu.embedding_ops
START = np.float32(np.random.RandomState(0).randn(5, 2))
IDS = np.int32([[0, 0], [0, 1], [1, 9], [-3, 2], [0, 4], [2, 2], [1, 0], [3, 0]])
RATE = 0.1
AT_ONCE, BY_WINDOW = embeddings.HostEmbeddingOptimizerSpec(RATE), embeddings.HostEmbeddingSGDGAOptimizerSpec(RATE, 2)


def expected(together):
    """The table after steps over the summed gradients of so many batches."""
    table = START.copy()
    for ids in np.clip(IDS, 0, 4).reshape(-1, 2 * together):
        np.add.at(table, ids, -RATE * 2 * table[ids])
    return table


def loss_of(rows):
    return tf.reduce_sum(rows**2)


def sgd():
    return ipu.optimizers.CrossReplicaOptimizer(v1.train.GradientDescentOptimizer(1.0))


def create(spec):
    return embeddings.create_host_embedding("table", START.shape, tf.float32, optimizer_spec=spec, initializer=START)


def table_after(runner, embedding, program, ipus):
    run = runner.compile(program, ipus)
    with embedding.register(runner.session):
        run()
    return runner.read(embedding.get_embedding_tensor())


@pytest.mark.parametrize(
    ("spec", "count", "replicas", "together"),
    [(AT_ONCE, 2, 1, 1), (AT_ONCE, 1, 2, 2), (BY_WINDOW, 1, 1, 1), (BY_WINDOW, 2, 2, 4)],
    ids=["at once", "replicas add up", "no window to wait for", "by window"],
)
def test_training_in_a_loop(spec, count, replicas, together):
    with Runner("graph") as runner:
        embedding, infeed = create(spec), runner.infeed(IDS)
        optimizer = ipu.optimizers.GradientAccumulationOptimizerV2(sgd(), count) if count > 1 else sgd()

        def step(ids):
            return optimizer.minimize(loss_of(embedding.lookup(ids)))

        found = table_after(runner, embedding, lambda: ipu.loops.repeat(8 // replicas, step, [], infeed), replicas)
        assert_allclose(found, expected(together), atol=1e-6)


def pipelined(runner, embedding, ipus, schedule):
    infeed, outfeed = runner.infeed(IDS), Outfeed()

    def program():
        return pipelining.pipeline(
            [embedding.lookup, loss_of],
            4,
            repeat_count=4 // ipus,
            infeed_queue=infeed,
            outfeed_queue=outfeed,
            optimizer_function=lambda loss: pipelining.OptimizerFunctionOutput(sgd(), loss),
            pipeline_schedule=schedule,
            reduction_method="mean",
        )

    return table_after(runner, embedding, program, ipus)


@pytest.mark.representatives(1)
@pytest.mark.parametrize(("spec", "ipus", "together"), [(BY_WINDOW, 4, 8), (BY_WINDOW, 2, 4), (AT_ONCE, 2, 1)])
def test_training_in_a_pipeline(spec, ipus, together):
    with Runner("graph") as runner:
        assert_allclose(pipelined(runner, create(spec), ipus, SEQUENTIAL), expected(together), atol=1e-6)


def test_updates_that_overlap_with_lookups_are_reported():
    with Runner("graph") as runner, pytest.warns(IpuWarning, match="misses the updates"):
        pipelined(runner, create(AT_ONCE), 2, pipelining.PipelineSchedule.Grouped)


def test_a_reference_variable_gets_its_updates():
    with Runner("graph") as runner:
        table = v1.Variable(START, use_resource=False, trainable=False)
        embedding = embeddings.HostEmbedding("table", table, optimizer_spec=AT_ONCE)
        found = table_after(runner, embedding, lambda: sgd().minimize(loss_of(embedding.lookup(tf.constant(IDS)))), 1)
        assert_allclose(found, expected(8), atol=1e-6)


def test_a_table_is_registered_once_around_its_runs():
    with Runner("graph") as runner:
        embedding = create(None)
        run = runner.compile(lambda: embedding.lookup(tf.constant(IDS)), 1)
        with embedding.register(runner.session):
            assert_allclose(run(), START[np.clip(IDS, 0, 4)])
            with refused(tf.errors.FailedPreconditionError, "already"), embedding.register(runner.session):
                pass
        with refused(tf.errors.FailedPreconditionError, "table is not registered"):
            run()


def test_it_needs_graph_mode():
    with refused(RuntimeError, "needs graph mode"):
        create(None)


def beside_a_factory(spec, **options):
    """Return the table, and another weight that the factory trains."""
    with Runner("graph") as runner:
        embedding, infeed, outfeed = create(spec), runner.infeed(IDS), Outfeed()
        offset, function = tf.Variable(0.0), ipu_optim.sgd(0.5, gradient_accumulation_count=4, **options)

        def last(rows):
            return [loss_of(rows) + offset, tf.constant(2.0)][: len(options.get("outputs", ["loss"]))]

        def program():
            queues = {"infeed_queue": infeed, "outfeed_queue": outfeed}
            return pipelining.pipeline([embedding.lookup, last], repeat_count=2, **queues, **function.pipeline_kwargs)

        return table_after(runner, embedding, program, 2), runner.read(offset)


def test_a_factory_trains_the_other_weights_beside_it():
    table, offset = beside_a_factory(BY_WINDOW)
    assert_allclose(table, expected(4), atol=1e-6)
    assert offset == -1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"loss_scale": 512}, "the loss scale"),
        ({"loss_scale": "auto"}, "the loss scale"),
        ({"loss_scale": lambda step: 2.0}, "the loss scale"),
        ({"outputs": ("loss", "weight")}, "each micro-batch's weight"),
    ],
    ids=["fixed", "auto", "scheduled", "weighted"],
)
def test_a_factor_of_the_loss_is_refused(options, cause):
    with pytest.raises(ipu_optim.ConfigError, match=f"embedding table .* {cause}"):
        beside_a_factory(BY_WINDOW, **options)


def test_a_table_that_does_not_train_allows_any_scale():
    table, offset = beside_a_factory(None, loss_scale="auto")
    assert_allclose(table, START)
    assert offset == -1
