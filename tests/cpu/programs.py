"""Small programs for the fallback's tests."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

from ipu_optim import ipu
from ipu_optim.step import variables
from tests.harness import SEQUENTIAL, Runner

v1 = tf.compat.v1
pipelining = ipu.pipelining_ops
Outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue


def identity(*values):
    return values


def plain(optimizer=None, **output):
    """A hand-written optimizer function. By default it takes a step of one gradient."""

    def function(loss, *_):
        chosen, arguments = optimizer or v1.train.GradientDescentOptimizer(1.0), output
        if not output and isinstance(chosen, v1.train.Optimizer):  # Eager variables are in no collection.
            arguments = {"compute_gradients_args": (variables.trainable(),)}
        return pipelining.OptimizerFunctionOutput(chosen, loss, **arguments)

    return function


def run_pipeline(mode, stages, data=None, *, count=1, ipus=2, runs=1, outfeed_mode=None, **options):
    """Run a pipeline and return its outfeed. `stages(w)` gives the stages, for a weight that starts at 1."""
    with Runner(mode) as runner:
        weight = tf.Variable(1.0, name="w")
        infeed = runner.infeed(np.arange(64, dtype=np.float32) if data is None else data)
        outfeed = Outfeed(outfeed_mode)
        options = {"pipeline_schedule": SEQUENTIAL, "infeed_queue": infeed, "outfeed_queue": outfeed, **options}
        run = runner.compile(lambda: pipelining.pipeline(stages(weight), count, **options), ipus)
        for _ in range(runs):
            run()
        return runner.read(outfeed.dequeue())


def scaled(weight):
    return [lambda x: weight * x, lambda x: x]


def on_replicas(mode, function, data, replicas):
    """Return what a function of one infeed element gives on each replica, as `[rounds, replicas, ...]`."""
    with Runner(mode) as runner:
        infeed, outfeed = runner.infeed(np.float32(data)), Outfeed()

        def program():
            return ipu.loops.repeat(len(data) // replicas, lambda x: outfeed.enqueue(function(x)), [], infeed)

        runner.compile(program, replicas)()
        return runner.read(outfeed.dequeue())


@contextlib.contextmanager
def refused(error, message):
    with pytest.raises(error) as caught:
        yield
    assert message in str(caught.value)
