"""One worker of the tests here: `python -m tests.distributed.worker FOLDER SCENARIO`. It leaves a JSON file."""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

import ipu_optim
from ipu_optim import ipu
from tests.distributed import problem
from tests.harness import SEQUENTIAL, configure

v1 = tf.compat.v1


def loss_of(a, b, x, y):
    return tf.reduce_mean(tf.square(tf.tensordot(tf.tensordot(x, a, 1), b, 1) - y))


def summary(weights, metrics):
    return {
        "weights": np.concatenate([np.ravel(w) for w in weights]).tolist(),
        **{k: float(metrics[k]) for k in metrics},
    }


def exchanges(graph):
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(node for function in definition.library.function for node in function.node_def)]
    return len({node.name for node in nodes if node.op in ("CollectiveReduceV2", "HorovodAllreduce")})


def train_pipeline(workers, mode, replicas=1, overflow_at=None, broadcast=True, before_update=lambda update: None):
    count = problem.BATCH // workers.count // replicas
    function = ipu_optim.sgdm(
        **problem.OPTIONS,
        gradient_accumulation_count=count,
        replicas=workers.count * replicas,
        loss_scale={"initial": 64},
    )
    configure(2 * replicas)
    with tf.Graph().as_default() if mode == "graph" else contextlib.nullcontext():
        a, b = weights = [tf.Variable(w) for w in problem.initial(seed=workers.index)]
        dataset = workers.shard(tf.data.Dataset.from_tensor_slices(problem.data(overflow_at)))
        infeed, outfeed = ipu.ipu_infeed_queue.IPUInfeedQueue(dataset), ipu.ipu_outfeed_queue.IPUOutfeedQueue()
        start, session = infeed.initializer, None
        stages = [lambda x, y: (tf.tensordot(x, a, 1), y), lambda h, y: tf.square(tf.tensordot(h, b, 1) - y)]

        def program():
            return ipu.pipelining_ops.pipeline(
                stages,
                infeed_queue=infeed,
                outfeed_queue=outfeed,
                pipeline_schedule=SEQUENTIAL,
                **function.pipeline_kwargs,
            )

        if mode == "graph":
            with ipu.scopes.ipu_scope("/device:IPU:0"):
                compiled = ipu.ipu_compiler.compile(program)
            session = workers.session()
            session.run([v1.global_variables_initializer(), start])
        else:
            strategy, compiled = ipu.ipu_strategy.IPUStrategy(), tf.function(program)
        if broadcast:
            workers.broadcast(weights, session)
        for update in range(problem.UPDATES):
            before_update(update)
            session.run(compiled) if session else strategy.run(compiled)
        state = weights, dict(function.metrics)
        return summary(*(session.run(state) if session else tf.nest.map_structure(lambda v: v.numpy(), state)))


def train_loop(workers):
    """`optimizer()` with no pipeline, accumulating by itself."""
    count = problem.BATCH // workers.count
    function = ipu_optim.sgdm(**problem.OPTIONS, gradient_accumulation_count=count, loss_scale=8)
    weights = [tf.Variable(w) for w in problem.initial(seed=workers.index)]
    workers.broadcast(weights)

    @tf.function
    def step(x, y):
        function.optimizer().minimize(lambda: loss_of(*weights, x, y), var_list=weights)

    for x, y in workers.shard(tf.data.Dataset.from_tensor_slices(problem.data())):
        step(x, y)
    graph = step.get_concrete_function(x, y).graph
    unconditional = [op.name for op in graph.get_operations() if op.type.startswith(("Collective", "Horovod"))]
    return {**summary([w.numpy() for w in weights], {}), "exchanges": exchanges(graph), "unconditional": unconditional}


def on_the_host(workers):
    mine = [np.float16([workers.index, np.nan, -0.0]), np.int64(2**62 + 1 + workers.index), workers.index == 0]
    variables = [tf.Variable(value) for value in mine]
    workers.broadcast(variables)
    ragged = tf.data.Dataset.range(2 * workers.count + 1).map(lambda i: {"x": tf.range(i), "pair": (i, -i)})
    return {
        "broadcast": [np.asarray(v.numpy()).tobytes().hex() for v in variables],
        "mean": workers.mean([workers.index, 1e-300]).tolist(),
        "shard": [len(element["x"]) for element in workers.shard(ragged)],
        "is_chief": workers.is_chief,
    }


def together():
    with ipu_optim.connect() as workers:
        result = {"host": on_the_host(workers), "function": train_pipeline(workers, "function")}
        if workers.count == 2:
            result["graph"] = train_pipeline(workers, "graph")
            result["replicas"] = train_pipeline(workers, "function", replicas=2)
            result["overflow"] = train_pipeline(workers, "function", overflow_at=problem.BATCH + 1)
            result["loop"] = train_loop(workers)
            try:
                train_pipeline(workers, "function", broadcast=False)
            except tf.errors.InternalError as error:
                result["apart"] = error.message
        return workers.index, result


def losing(name, victim, mode):
    """The victim sends itself a signal between two updates."""

    def before_update(update):
        if update == 2 and workers.index == int(victim):
            Path(sys.argv[1], "lost").write_text(str(os.getpid()))
            os.kill(os.getpid(), getattr(signal, name))

    # The timeout also covers start-up, so the workers first wait for each other's imports.
    Path(sys.argv[1], f"ready{os.getpid()}").touch()
    while len(list(Path(sys.argv[1]).glob("ready*"))) < 2:
        time.sleep(0.05)
    with ipu_optim.connect(timeout=10) as workers:
        return workers.index, train_pipeline(workers, mode, before_update=before_update)


def train_mirrored(strategy, accumulate=1, overflow_at=None):
    replicas = strategy.num_replicas_in_sync
    with strategy.scope():
        weights, counter = [tf.Variable(w) for w in problem.initial()], tf.Variable(0, trainable=False)
    options = {"gradient_accumulation_count": accumulate, "loss_scale": {"initial": 64}, "replicas": replicas}
    function = ipu_optim.sgdm(**problem.OPTIONS, **options, var_list=weights, global_step=counter)

    @tf.function
    def step(x, y):
        def replica():
            index = tf.distribute.get_replica_context().replica_id_in_sync_group
            function.optimizer().minimize(lambda: loss_of(*weights, x[index::replicas], y[index::replicas]))

        strategy.run(replica)

    for x, y in zip(*(np.split(values, problem.UPDATES * accumulate) for values in problem.data(overflow_at))):
        step(x, y)
    copies = zip(*(strategy.experimental_local_results(v) for v in [*weights, counter]))
    return [summary([a.numpy(), b.numpy()], {**function.metrics, "global_step": steps}) for a, b, steps in copies]


def fit_mirrored(strategy):
    with strategy.scope():
        layers = [tf.keras.layers.Dense(units, use_bias=False) for units in (4, 1)]
        model = tf.keras.Sequential([tf.keras.Input([3]), *layers])
        model.set_weights([w.reshape(len(w), -1) for w in problem.initial()])
        model.compile(ipu_optim.sgdm(**problem.OPTIONS, loss_scale=64).keras_optimizer(), "mse")
    x, y = problem.data()
    if len(strategy.extended.worker_devices) < strategy.num_replicas_in_sync and not tf.__version__.startswith("2.6"):
        # Keras 3's own fit() does not run under MultiWorkerMirroredStrategy, whatever the optimizer.
        def replica(x, y):
            own = slice(tf.distribute.get_replica_context().replica_id_in_sync_group, None, 2)
            model.train_step((x[own], y[own, None]))

        step = tf.function(lambda *batch: strategy.run(replica, batch))
        for batch in zip(np.split(x, problem.UPDATES), np.split(y, problem.UPDATES)):
            step(*batch)
    else:
        model.fit(tf.data.Dataset.from_tensor_slices((x, y[:, None])).batch(problem.BATCH), verbose=0)
    copies = zip(*(strategy.experimental_local_results(getattr(w, "_value", w)) for w in model.weights))
    return [summary([w.numpy() for w in weights], {}) for weights in copies]


def mirrored():
    if "TF_CONFIG" in os.environ:
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    else:
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    configure(1)
    result = {
        "plain": train_mirrored(strategy),
        "accumulating": train_mirrored(strategy, accumulate=2),
        "overflow": train_mirrored(strategy, overflow_at=problem.BATCH + 1),
        "keras": fit_mirrored(strategy),
    }
    if "TF_CONFIG" in os.environ and tf.__version__.startswith("2.6"):
        # The strategy never joins these threads, and one that ends while Python exits aborts the process.
        for reduction in strategy.extended._cross_device_ops, strategy.extended._host_cross_device_ops:
            reduction._pool.close()
            reduction._pool.join()
    return getattr(strategy.cluster_resolver, "task_id", None) or 0, result


def synchronous_servers():
    v1.disable_eager_execution()
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    cluster, job, index = resolver.cluster_spec(), resolver.task_type, resolver.task_id
    server = tf.distribute.Server(cluster, job, index)
    if job == "ps":
        server.join()
    with v1.device(v1.train.replica_device_setter(worker_device=f"/job:worker/task:{index}", cluster=cluster)):
        a, b = weights = [tf.Variable(w) for w in problem.initial(seed=index)]
        step = v1.train.get_or_create_global_step()
        x, y = v1.placeholder(tf.float32, [None, 3]), v1.placeholder(tf.float32, [None])
        function = ipu_optim.sgdm(**problem.OPTIONS, replicas=2, loss_scale={"initial": 64})
        optimizer = v1.train.SyncReplicasOptimizer(function.optimizer(), 2)
        train = optimizer.minimize(loss_of(tf.gather(a, [0, 1, 2]), b, x, y), step)  # A sparse gradient, too.
    hook = optimizer.make_session_run_hook(index == 0, num_tokens=0)
    config = v1.ConfigProto(device_filters=["/job:ps", f"/job:worker/task:{index}"])
    session = v1.train.MonitoredTrainingSession(server.target, index == 0, hooks=[hook], config=config)
    for xs, ys in zip(*(np.split(values, problem.UPDATES) for values in problem.data(problem.BATCH + 1))):
        session.run(train, {x: xs[index::2], y: ys[index::2]})
    result = summary(*session.run([weights, {**function.metrics, "global_step": step}]))
    return index, {**result, "devices": sorted({v.device for v in function.variables()})}


if __name__ == "__main__":
    folder, scenario, *arguments = sys.argv[1:]
    index, result = globals()[scenario](*arguments)
    Path(folder, f"{index}.json").write_text(json.dumps(result))
