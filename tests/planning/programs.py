"""Small programs to plan."""

import numpy as np
import tensorflow as tf

import ipu_optim
from ipu_optim import ipu
from tests.harness import Runner

BATCH, WIDTHS = 4, (8, 64, 32, 2)
SIZES = [a * b for a, b in zip(WIDTHS, WIDTHS[1:])]


def piped(stages, data, optimizer_function=None, count=12, mode="function", ipus=4, **options):
    """Return a program whose stages are made by `stages()`."""

    def program():
        with Runner(mode) as runner:
            dataset = tf.data.Dataset.from_tensors(data).repeat()
            infeed, outfeed = runner.infeed(dataset), ipu.ipu_outfeed_queue.IPUOutfeedQueue()
            functions = stages()

            def pipeline():
                feeds = {"infeed_queue": infeed, "outfeed_queue": outfeed, "optimizer_function": optimizer_function}
                return ipu.pipelining_ops.pipeline(functions, count, **feeds, **options)

            runner.compile(pipeline, ipus)()

    return program


def three_layers(dtype="float32", optimizer=ipu_optim.adam, **options):
    """Each stage multiplies by a matrix and takes tanh. The last returns the mean."""

    def stages():
        weights = [
            tf.Variable(np.full(shape, 0.1, dtype), name=f"w{i}") for i, shape in enumerate(zip(WIDTHS, WIDTHS[1:]))
        ]
        first, second, third = [lambda x, weight=weight: tf.tanh(x @ weight) for weight in weights]
        return [first, second, lambda x: tf.reduce_mean(third(x))]

    return piped(stages, np.ones((BATCH, WIDTHS[0]), dtype), optimizer and optimizer(0.1), **options)


def column(plan, name):
    return [getattr(stage, name) for stage in plan.stages]
