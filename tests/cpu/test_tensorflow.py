"""The fallback among TensorFlow's other parts: strategies, Keras, checkpoints and garbage collection."""

import gc
import weakref

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from ipu_optim import ipu
from tests.cpu.programs import Outfeed, pipelining, plain, refused, scaled, v1
from tests.harness import Runner, configure


def dense():
    return tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")


def test_layers_build_their_weights_inside_stages(mode):
    with Runner(mode) as runner:
        first, second = dense(), dense()
        infeed, outfeed = runner.infeed(np.ones((8, 1, 1), "f")), Outfeed()

        def function(loss):
            weights = [getattr(layer.kernel, "_value", layer.kernel) for layer in (first, second)]
            return plain(v1.train.GradientDescentOptimizer(0.125), compute_gradients_args=(weights,))(loss)

        stages = [first, lambda x: tf.reduce_sum(second(x))]
        queues = {"infeed_queue": infeed, "outfeed_queue": outfeed}
        run = runner.compile(lambda: pipelining.pipeline(stages, 4, optimizer_function=function, **queues), 2)
        run(), run()
        assert runner.read(outfeed.dequeue())[0].tolist() == [1] * 4 + [0.25] * 4


def test_layers_are_created_inside_stages_in_graph_mode():
    with Runner("graph") as runner:
        outfeed, stages = Outfeed(), [lambda x: dense()(x), lambda x: tf.reduce_sum(dense()(x))]
        options = {"inputs": [np.ones((1, 1), "f")], "outfeed_queue": outfeed, "repeat_count": 2}
        function = plain(v1.train.GradientDescentOptimizer(0.125))
        runner.compile(lambda: pipelining.pipeline(stages, 4, optimizer_function=function, **options), 2)()
        assert len(v1.trainable_variables()) == 2
        assert runner.read(outfeed.dequeue())[0].tolist() == [1] * 4 + [0.25] * 4


def test_a_second_trace_shares_variables_and_queues():
    with Runner("function") as runner:
        configure(4)
        weight, infeed, outfeed = tf.Variable(1.0), runner.infeed(np.ones(12, "f")), Outfeed()
        options = {"optimizer_function": plain(), "pipeline_schedule": pipelining.PipelineSchedule.Sequential}

        @tf.function(jit_compile=True)
        def program(count, infeed, outfeed):
            pipelining.pipeline(scaled(weight), count, infeed_queue=infeed, outfeed_queue=outfeed, **options)

        for count in (1, 2, 1):
            runner.strategy.run(program, args=(count, infeed, outfeed))
        assert outfeed.dequeue()[0].numpy()[:, 0].tolist() == [1, -1, -1, -5]


def test_an_iterator_gives_each_replica_its_own_elements():
    @tf.function(jit_compile=True)
    def program(iterator):
        total = 0.0
        for _ in tf.range(2):
            total += next(iterator)
        return total, ipu.cross_replica_ops.cross_replica_sum(total)

    configure(2)
    with Runner("function") as runner:
        iterator = iter(tf.data.Dataset.from_tensor_slices([1.0, 10.0, 2.0, 20.0]))
        assert runner.read(runner.strategy.run(program, args=(iterator,))) == (3, 33)


def test_a_strategy_runs_a_concrete_function():
    configure(2)
    function = tf.function(lambda x: ipu.cross_replica_ops.cross_replica_sum(x)).get_concrete_function(tf.constant(1))
    assert ipu.ipu_strategy.IPUStrategy().run(function, args=(tf.constant(3),)) == 6


def test_a_python_function_is_converted_like_the_function_that_runs_it():
    def step(x):
        if x > 0:
            x = x * 10
        return ipu.cross_replica_ops.cross_replica_sum(x)

    @tf.function
    def outer(x):
        return strategy.run(step, args=(x,))

    configure(2)
    strategy = ipu.ipu_strategy.IPUStrategy()
    assert [outer(tf.constant(x)).numpy() for x in (1, -1)] == [20, -2]


def test_what_a_strategy_does_not_run():
    configure(1)
    strategy = ipu.ipu_strategy.IPUStrategy()
    with refused(ValueError, "tf.function"):
        strategy.run(lambda: 1)
    with refused(TypeError, "float64"):
        strategy.run(tf.function(lambda x: tf.cast(x, tf.float32)), args=(np.ones(2),))


def fit():
    with Runner("function"):
        model = tf.keras.Sequential([tf.keras.Input([1]), dense()])
        model.compile(tf.keras.optimizers.SGD(0.25), "mse")
        model.fit(np.ones((2, 1), "f"), np.zeros((2, 1), "f"), batch_size=1, verbose=0)
    return model


def test_a_keras_model_trains_with_no_pipeline():
    configure(1)
    assert fit().get_weights()[0].item() == 0.25


def test_a_checkpoint_holds_only_the_users_variables_and_its_graph_can_be_imported(tmp_path):
    with Runner("graph") as runner:
        weight = tf.Variable(0.0, name="w")
        sgd = v1.train.GradientDescentOptimizer(1.0)
        optimizer = ipu.optimizers.CrossReplicaGradientAccumulationOptimizerV2(sgd, 2)
        runner.compile(lambda: ipu.loops.repeat(2, lambda: optimizer.minimize(weight * 3)), 2)()
        path = v1.train.Saver().save(runner.session, str(tmp_path / "model"))
    assert tf.train.list_variables(path) == [("w", [])]
    with Runner("graph") as runner:
        v1.train.import_meta_graph(path + ".meta").restore(runner.session, path)
        assert runner.read(v1.global_variables()) == [-6]


def test_configuring_after_a_session_has_run_is_an_error():
    with Runner("graph") as runner:
        run = runner.compile(lambda: ipu.cross_replica_ops.cross_replica_sum(1), 2)
        assert run() == 2
        configure(4)
        with refused(tf.errors.InvalidArgumentError, "before the first Session.run"):
            run()


def test_a_program_that_is_dropped_is_freed(mode):
    def build():
        with Runner(mode) as runner:
            weight, infeed, outfeed = tf.Variable(0.0), runner.infeed(np.ones(4, "f")), Outfeed()
            graphs = []

            def body(x):
                graphs.append(weakref.ref(v1.get_default_graph()))
                return outfeed.enqueue(x), weight.assign_add(ipu.cross_replica_ops.cross_replica_sum(x)).op

            runner.compile(lambda: ipu.loops.repeat(2, body, [], infeed), 2)()
        return [weakref.ref(weight), *graphs]

    def functions():
        return {name for name in context.context().list_function_names() if "ipu_" in name}

    before = functions()
    references = build()
    gc.collect()
    assert functions() <= before
    assert [reference() for reference in references] == [None] * len(references)
