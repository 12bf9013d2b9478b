"""What an IPU refuses, with its exception types, and what it is likely to."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.keras.optimizer_v2 import gradient_descent

import ipu_optim
from ipu_optim import IpuWarning, ipu
from tests.cpu.programs import Outfeed, identity, pipelining, plain, refused, run_pipeline, scaled, v1
from tests.harness import Runner, configure, train

errors, Schedule, Recomputation = tf.errors, pipelining.PipelineSchedule, pipelining.RecomputationMode


@pytest.mark.representatives(1)
@pytest.mark.parametrize(
    ("schedule", "training", "bad", "good"),
    [
        (Schedule.Grouped, True, 3, 6),
        (Schedule.Grouped, False, 4, 6),
        (Schedule.Interleaved, True, 2, 3),
        (Schedule.Interleaved, False, 2, 3),
        (Schedule.Sequential, True, 0, 1),
    ],
)
def test_counts_that_a_schedule_forbids(schedule, training, bad, good, mode):
    def run(count):
        options = {"pipeline_schedule": schedule, "optimizer_function": plain() if training else None}
        return run_pipeline(mode, lambda w: [*scaled(w), identity], count=count, ipus=4, **options)

    with refused(errors.FailedPreconditionError, f"Use {good}"):
        run(bad)
    assert run(good)[0].tolist() == list(range(good))


def test_io_tiles_need_a_least_count_and_no_multiple():
    config = ipu.config.IPUConfig()
    config.auto_select_ipus, config.io_tiles.num_io_tiles = 2, 32
    config.configure_ipu_system()
    outfeed = Outfeed()
    with refused(errors.FailedPreconditionError, "at least 4 when there are I/O tiles"):
        pipelining.pipeline([identity] * 2, 2, inputs=[1.0], outfeed_queue=outfeed)
    pipelining.pipeline([identity] * 2, 5, inputs=[1.0], outfeed_queue=outfeed)
    assert outfeed.dequeue()[0].shape == [5]


def test_a_variable_lives_on_one_ipu(mode):
    def stages(w):
        return [lambda x: w * x, identity, lambda x: w * x]

    with refused(errors.UnimplementedError, "w:0 is used by stage 0 on IPU 0 and stage 2 on IPU 2"):
        run_pipeline(mode, stages, ipus=4)
    (losses,) = run_pipeline(
        mode, stages, np.float32([2, 1]), runs=2, device_mapping=[0, 1, 0], optimizer_function=plain()
    )
    assert losses.tolist() == [2, 9]


@pytest.mark.parametrize("ipus", [2, 6])
def test_too_few_ipus(ipus, mode):
    with refused(errors.InternalError, "to a multiple of 4"):
        run_pipeline(mode, lambda _: [identity] * 3, ipus=ipus)


def test_a_refused_program_changes_nothing():
    with Runner("graph") as runner:
        weight = tf.Variable(1.0)
        options = {"inputs": [1.0], "optimizer_function": plain(), "outfeed_mask": [True]}
        run = runner.compile(lambda: pipelining.pipeline(scaled(weight), 3, **options), 2)
        with refused(errors.FailedPreconditionError, "Use 4"):
            run()
        assert runner.read(weight) == 1


@pytest.mark.parametrize("where", ["stage", "earlier stage", "optimizer function"])
def test_a_captured_tensor(where, mode):
    held = []

    def stages(w):
        held.append(w + 1)

        def first(x):
            if where == "earlier stage":
                held.append(x * 2)
            return w * x

        return [first, lambda x: x if where == "optimizer function" else x * held[-1]]

    def function(loss):
        return plain(v1.train.GradientDescentOptimizer(held[-1] if where == "optimizer function" else 1.0))(loss)

    with refused(ValueError, "Only variables can be captured"):
        run_pipeline(mode, stages, optimizer_function=function)


def test_dynamic_infeed_shapes():
    with refused(ValueError, "drop_remainder=True"):
        ipu.ipu_infeed_queue.IPUInfeedQueue(tf.data.Dataset.from_tensors(1.0).batch(2))


def test_tensors_that_a_feed_cannot_carry(mode):
    with refused(errors.FailedPreconditionError, "Tensor 1 of the infeed is int64"):
        run_pipeline(mode, lambda _: [lambda x, _: x, identity], (np.float32([1]), np.int64([1])))
    with refused(errors.FailedPreconditionError, "Tensor 0 of the outfeed is int64"):
        run_pipeline(mode, lambda _: [identity, lambda x: tf.cast(x, tf.int64)])
    with refused(errors.InvalidArgumentError, "empty shape"):
        run_pipeline(mode, lambda _: [identity, lambda x: x + tf.zeros([2, 0])])


def test_one_pipeline_per_program(mode):
    def program():
        return tf.group([pipelining.pipeline([identity] * 2, 2, inputs=[1.0], outfeed_queue=Outfeed()) for _ in "ab"])

    with Runner(mode) as runner, refused(errors.FailedPreconditionError, "one pipeline only"):
        runner.compile(program, 2)()


class Annotated(v1.train.GradientDescentOptimizer):
    def apply_gradients(self, grads_and_vars: list):
        return super().apply_gradients(grads_and_vars)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"count": None}, ValueError, "is missing"),
        ({"count": -1}, ValueError, "positive"),
        ({"repeat_count": 0}, ValueError, "at least 1"),
        ({"repeat_count": 1.0}, TypeError, "repeat_count"),
        ({"device_mapping": [0]}, ValueError, "one for each of the 2 stages"),
        ({"device_mapping": 1}, TypeError, "device_mapping"),
        ({"pipeline_schedule": "Grouped"}, TypeError, "pipeline_schedule"),
        ({"pipeline_schedule": Schedule.Interleaved, "device_mapping": [0, 0]}, NotImplementedError, "Use Grouped"),
        ({"recomputation_mode": Recomputation.RecomputeThenBackpropagate}, errors.UnimplementedError, "Auto"),
        ({"reduction_method": "max"}, ValueError, "RUNNING_MEAN"),
        ({"batch_serialization_iterations": 2, "device_mapping": [0, 1]}, NotImplementedError, "single IPU"),
        ({"batch_serialization_iterations": 2, "reduction_method": "mean"}, ValueError, "SUM"),
        ({"continuous_weight_updates": True}, NotImplementedError, "Remove it"),
        ({"infeed_queue": [1.0]}, TypeError, "infeed_queue"),
        ({"outfeed_queue": None}, ValueError, "no outfeed_queue"),
        ({"outfeed_mask": [True, True]}, ValueError, "each of the 1 outputs"),
        ({"outfeed_mask": [True], "outfeed_loss": True}, ValueError, "Keep one"),
        ({"outfeed_loss": True, "optimizer_function": None}, ValueError, "for training"),
        ({"forward_propagation_stages_poplar_options": [{}, {}]}, TypeError, "PipelineStageOptions"),
        ({"replicated_optimizer_state_sharding": True, "offload_weight_update_variables": False}, ValueError, "Remove"),
        ({"optimizer_function": lambda loss: loss}, TypeError, "not an OptimizerFunctionOutput"),
        ({"optimizer_function": plain(Annotated(1.0))}, ValueError, "annotations"),
        ({"optimizer_function": lambda loss: plain(gradient_descent.SGD())(loss)}, RuntimeError, "variables or a tape"),
    ],
)
def test_bad_arguments(options, error, message):
    with refused(error, message):
        run_pipeline("graph", scaled, **{"optimizer_function": plain(), **options})


def test_optimizers_that_a_pipeline_does_not_take():
    stock, loss = v1.train.GradientDescentOptimizer(1.0), tf.constant(1.0)
    for optimizer, options, error, message in [
        (tf.keras.optimizers.SGD(), {}, TypeError, "no tf.keras optimizer"),
        (v1.train.SyncReplicasOptimizer(stock, 1, 1), {}, TypeError, "with no pipeline"),
        (stock, {"variables": [tf.Variable(1.0)]}, ValueError, "var_list"),
        (gradient_descent.SGD(), {"compute_gradients_args": (1,)}, ValueError, "no compute_gradients"),
    ]:
        with refused(error, message):
            pipelining.OptimizerFunctionOutput(optimizer, loss, **options)


def test_compiling_needs_an_ipu_device():
    def placed():
        with ipu.scopes.ipu_scope("/device:IPU:0"):
            return tf.constant(1.0) + 1

    configure(1)
    with Runner("graph") as runner:
        with refused(RuntimeError, "inside ipu_scope"):
            ipu.ipu_compiler.compile(lambda: tf.constant(1.0))
        assert runner.read(ipu.ipu_compiler.compile(placed)) == [2]


def test_a_device_must_be_configured():
    function = tf.function(lambda: tf.constant(1))
    with pytest.warns(IpuWarning, match="No IPU system is configured"):
        ipu.ipu_strategy.IPUStrategy().run(function)
    configure(1)
    with refused(errors.FailedPreconditionError, "/device:IPU:1 is not configured"):
        ipu.ipu_strategy.IPUStrategy("/device:IPU:1").run(function)


def test_a_queue_of_another_device_is_reported():
    configure([1, 1])
    outfeed = Outfeed(device_ordinal=1)
    with pytest.warns(IpuWarning, match="Set its device_ordinal"):
        ipu.ipu_strategy.IPUStrategy().run(tf.function(lambda: outfeed.enqueue(1.0)))


def test_assigning_in_a_stage_is_reported(mode):
    with pytest.warns(IpuWarning, match="assigns to w:0"):
        run_pipeline(mode, lambda w: [lambda x: w.assign_add(x), identity])


@pytest.mark.parametrize("place", ["compute_gradients", "optimizer_function"])
def test_arithmetic_that_belongs_in_the_update_is_reported(place):
    def function(loss):
        scale = v1.get_variable("scale", initializer=2.0, trainable=False)

        class Unscaling(v1.train.GradientDescentOptimizer):
            def compute_gradients(self, *args):
                return [(g / scale, v) for g, v in super().compute_gradients(*args)]

        return plain(Unscaling(1.0) if place == "compute_gradients" else v1.train.GradientDescentOptimizer(1 / scale))(
            loss
        )

    with pytest.warns(IpuWarning, match=f"{place} .* scale:0.* in apply_gradients"):
        assert train(function, [[1], [3]], "graph").weights == [-0.5, -1.5]


def test_a_factory_with_another_count_than_the_pipeline():
    with refused(ipu_optim.ConfigError, "pipeline_kwargs"):
        train(ipu_optim.sgd(1.0, gradient_accumulation_count=4), [[1] * 4], "graph", count=2)
