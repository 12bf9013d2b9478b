"""Under Graphcore's strategies gradients are averaged exactly once, although a stock optimizer sums there."""

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim.verification import reference

REPLICAS = 4
GRADIENTS = np.float32([1, 2, 3, 10, -1, 0, 2, 1])
MEANS = GRADIENTS.reshape(-1, REPLICAS).mean(1)


@pytest.fixture(params=["IPUStrategy", "PopDistStrategy"])
def start(request, sdk):
    """A function that gives four replicas of a program on so many IPUs, in one process or in two."""

    def configured(ipus):
        config = sdk.config.IPUConfig()
        ipu_optim.expose_overflow(config)
        if request.param == "IPUStrategy":
            strategy, config.auto_select_ipus = sdk.ipu_strategy.IPUStrategy(), ipus * REPLICAS
        else:
            strategy, config.auto_select_ipus = sdk.distributed.popdist_strategy.PopDistStrategy(), ipus * REPLICAS // 2
            strategy.update_ipu_config(config)
        config.configure_ipu_system()
        return strategy

    yield configured
    assert not sdk.log.replicas_diverged


@pytest.fixture
def infeed(sdk):
    queue = sdk.ipu_infeed_queue.IPUInfeedQueue(tf.data.Dataset.from_tensor_slices(GRADIENTS))
    queue.initializer  # noqa: B018
    return queue


def run(strategy, program):
    strategy.run(tf.function(lambda: (program(), None)[1]))


@pytest.mark.representatives(2)
@pytest.mark.parametrize("name", ["sgdm", "stock"])
def test_in_a_pipeline(sdk, start, infeed, scratch_registry, name):
    ipu_optim.register("stock")(lambda learning_rate: tf.compat.v1.train.MomentumOptimizer(learning_rate, 0.9))
    strategy = start(2)
    with strategy.scope():
        weight = tf.Variable([0.0, 0.0])
        options = {"replicas": REPLICAS, "scale_learning_rate": "linear", "loss_scale": "dynamic"}
        function = ipu_optim.get(name)(learning_rate=0.25, gradient_accumulation_count=1, moving_average=0.5, **options)
    kwargs = {"infeed_queue": infeed, "outfeed_queue": sdk.ipu_outfeed_queue.IPUOutfeedQueue(), "repeat_count": 2}
    kwargs.update(function.pipeline_kwargs, pipeline_schedule=sdk.pipelining_ops.PipelineSchedule.Sequential)
    run(strategy, lambda: sdk.pipelining_ops.pipeline([lambda g: weight * g, tf.reduce_sum], **kwargs))
    np.testing.assert_allclose(weight.numpy(), reference.trained("sgdm", [0, 0], zip([1, 1], MEANS)), rtol=1e-6)
    assert sdk.log.collectives.count((2,)) == len(MEANS)
    assert function.metrics["applied_steps"].numpy() == 2


def test_without_a_pipeline(sdk, start, infeed):
    strategy = start(1)
    with strategy.scope():
        weight, optimizer = tf.Variable(0.0), ipu_optim.sgd(learning_rate=1).optimizer()
    run(strategy, lambda: sdk.loops.repeat(2, lambda g: optimizer.minimize(weight * g), infeed_queue=infeed))
    assert weight.numpy() == -MEANS.sum()


@pytest.mark.skipif(not tf.__version__.startswith("2.6."), reason="Graphcore's Keras is Keras 2.6")
def test_a_keras_optimizer_on_a_loss_that_keras_has_divided(sdk, start, infeed):
    strategy = start(1)
    with strategy.scope():
        weight, optimizer = tf.Variable(0.0), ipu_optim.sgd(learning_rate=1, loss_scale=8).keras_optimizer()

    def step(gradient):  # The two calls that Graphcore's Keras makes.
        loss = weight * gradient / strategy.num_replicas_in_sync
        return tf.group(optimizer.apply_gradients(list(zip(optimizer.get_gradients(loss, [weight]), [weight]))))

    run(strategy, lambda: sdk.loops.repeat(2, step, infeed_queue=infeed))
    assert weight.numpy() == -MEANS.sum()


def test_state_is_restored_from_a_checkpoint(sdk, start, infeed, tmp_path):
    strategy, path = start(1), None
    for _ in MEANS:
        with strategy.scope():
            weight, function = tf.Variable(0.0), ipu_optim.sgdm(learning_rate=1)
            checkpoint = tf.train.Checkpoint(weight=weight, optimizer=function)
            checkpoint.restore(path)

        def body(gradient, weight=weight, function=function):
            return function.optimizer().minimize(weight * gradient)

        run(strategy, lambda body=body: sdk.loops.repeat(1, body, infeed_queue=infeed))
        path = checkpoint.save(str(tmp_path / "state"))
    assert weight.numpy() == pytest.approx(reference.trained("sgdm", 0, zip([1, 1], MEANS)))
