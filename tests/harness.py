"""Runs programs in either mode, and trains a model whose gradients are whatever a test says."""

import contextlib
from types import SimpleNamespace

import numpy as np
import tensorflow as tf

import ipu_optim
from ipu_optim import ipu

v1 = tf.compat.v1
SEQUENTIAL = ipu.pipelining_ops.PipelineSchedule.Sequential


def configure(ipus, expose_overflow=True):
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = ipus
    if expose_overflow:
        ipu_optim.expose_overflow(config)
    config.configure_ipu_system()


class Runner:
    """The same few calls for both modes. Graph mode configures the system last, as Graphcore's programs do."""

    def __init__(self, mode):
        self.graph_mode = mode == "graph"
        self.session = None
        self._infeeds = []

    def __enter__(self):
        self._stack = contextlib.ExitStack()
        if self.graph_mode:
            self._stack.enter_context(tf.Graph().as_default())
            self.session = self._stack.enter_context(v1.Session())
        else:
            self.strategy = ipu.ipu_strategy.IPUStrategy()
            self._stack.enter_context(self.strategy.scope())
        return self

    def __exit__(self, *error):
        return self._stack.__exit__(*error)

    def infeed(self, data):
        dataset = data if hasattr(data, "element_spec") else tf.data.Dataset.from_tensor_slices(data)
        queue = ipu.ipu_infeed_queue.IPUInfeedQueue(dataset)
        self._infeeds.append(queue.initializer)
        return queue

    def compile(self, program, ipus, **options):
        """Return a function that runs `program` once."""
        if not self.graph_mode:
            configure(ipus, **options)

            @tf.function
            def function():
                result = program()
                return None if isinstance(result, tf.Operation) else result

            return lambda: self.read(self.strategy.run(function))
        with ipu.scopes.ipu_scope("/device:IPU:0"):
            compiled = ipu.ipu_compiler.compile(program)
        configure(ipus, **options)
        self.session.run([v1.global_variables_initializer(), self._infeeds])
        single = isinstance(compiled, list) and len(compiled) == 1
        return lambda: self.session.run(compiled[0] if single else compiled)

    def read(self, values):
        if self.graph_mode:
            return self.session.run(values)
        return tf.nest.map_structure(lambda x: x if x is None else x.numpy(), values)


def train(
    function,
    gradients,
    mode,
    *,
    initial=None,
    count=None,
    replicas=1,
    stages=2,
    dtype=tf.float32,
    extra=(),
    returns=lambda loss, *extra: (loss, *extra),
    names=None,
    expose_overflow=True,
    **pipeline,
):
    """Train weights on a linear loss, one update per run, and return what happened.

    `gradients` has, for each weight, its true gradient in each micro-batch, in the order of the infeed.
    `extra` has further values per micro-batch. The last stage returns `returns(loss, *extra)`.
    """
    gradients = [np.asarray(g, np.float32) for g in gradients]
    initial = [np.zeros(g.shape[1:]) for g in gradients] if initial is None else initial
    names = names or [f"w{i}" for i in range(len(gradients))]
    kwargs = dict(getattr(function, "pipeline_kwargs", {"optimizer_function": function}), **pipeline)
    kwargs["gradient_accumulation_count"] = count or kwargs.get("gradient_accumulation_count", 1)
    kwargs.setdefault("pipeline_schedule", SEQUENTIAL)
    with Runner(mode) as runner:
        weights = [tf.Variable(np.asarray(x, dtype.as_numpy_dtype), name=n) for x, n in zip(initial, names)]
        infeed = runner.infeed((*gradients, *(np.asarray(values) for values in extra)))
        outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()

        def stage(number):
            def run(loss, *values):
                for weight, gradient in list(zip(weights, values))[number::stages]:
                    loss += tf.reduce_sum(tf.cast(weight, tf.float32) * gradient)
                return (loss, *values) if number < stages - 1 else returns(loss, *values[len(weights) :])

            return run

        def program():
            functions = [stage(number) for number in range(stages)]
            return ipu.pipelining_ops.pipeline(
                functions, inputs=[0.0], infeed_queue=infeed, outfeed_queue=outfeed, **kwargs
            )

        serial = kwargs.get("batch_serialization_iterations", 1)
        ipus = replicas if serial > 1 else replicas << (stages - 1).bit_length()
        run = runner.compile(program, ipus, expose_overflow=expose_overflow)
        per_run = kwargs["gradient_accumulation_count"] * serial * replicas * kwargs.get("repeat_count", 1)
        history = []
        for _ in range(len(gradients[0]) // per_run):
            run()
            history.append([np.asarray(value, np.float32) for value in runner.read(weights)])
        return SimpleNamespace(
            weights=history[-1],
            w=history[-1][0],
            history=history,
            variables=weights,
            metrics=runner.read(dict(getattr(function, "metrics", {}))),
            outfeed=runner.read(outfeed.dequeue()),
        )


def updated(function, initial, gradients, dtype=tf.float32):
    """Update named weights eagerly, with no pipeline. Return them, and their values after each update.

    `gradients` has a mapping from names to true gradients for each update.
    """
    weights, history = [tf.Variable(value, dtype=dtype, name=name) for name, value in initial.items()], []
    for given in gradients:
        pairs = [(np.float32(given[name]), weight) for name, weight in zip(initial, weights)]
        function.optimizer().minimize(lambda: sum(tf.reduce_sum(tf.cast(w, tf.float32) * g) for g, w in pairs))  # noqa: B023
        history.append([np.float32(weight.numpy()) for weight in weights])
    return weights, history
