"""Programs that would train for ever. Each update takes 4 micro-batches of 3 examples on each replica.

As a script: programs.py KIND [WIDTH]
"""

import sys

import numpy as np
import tensorflow as tf

import ipu_optim
from ipu_optim import ipu

v1 = tf.compat.v1
COUNT, BATCH = 4, 3


def configure(ipus):
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = ipus
    config.configure_ipu_system()


def data(value=1.0):
    """It is too short for even one run."""
    return tf.data.Dataset.from_tensors((np.float32(0), np.full((BATCH, 2), value, np.float32))).repeat(5)


class Pipeline:
    def __init__(self, dataset=data, ipus=4, width=2, outfeed_mode="ALL", **options):
        self.dataset, self.ipus, self.width, self.mode = dataset, ipus, width, outfeed_mode
        self.options = {"repeat_count": 2, **options}

    def build(self):
        weight = tf.Variable(np.ones((2, self.width), np.float32))
        self.function = ipu_optim.sgd(1e-9)
        self.infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(self.dataset())
        self.outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue(ipu.ipu_outfeed_queue.IPUOutfeedMode[self.mode])
        return lambda: ipu.pipelining_ops.pipeline(
            [lambda _, x: x @ weight, tf.reduce_mean],
            **{"gradient_accumulation_count": COUNT, **self.options},
            infeed_queue=self.infeed,
            outfeed_queue=self.outfeed,
            optimizer_function=self.function,
        )

    def in_a_session(self, start=lambda: v1.Session()):
        with tf.Graph().as_default():
            with ipu.scopes.ipu_scope("/device:IPU:0"):
                train = ipu.ipu_compiler.compile(self.build())
            everything = [v1.global_variables_initializer(), self.infeed.initializer]
            steps, train = self.function.metrics["applied_steps"].read_value(), {"a": [tf.group(train).name]}
            v1.train.get_or_create_global_step()
            configure(self.ipus)
            with start() as session:
                session.run(everything)
                self.updates = lambda: session.run(steps)
                while True:
                    session.run(train)

    def in_a_strategy(self, wrap=lambda strategy, train: lambda: strategy.run(train)):
        configure(self.ipus)
        strategy = ipu.ipu_strategy.IPUStrategy()
        with strategy.scope():
            program = self.build()
            self.infeed.initializer  # noqa: B018
            self.updates = lambda: int(self.function.metrics["applied_steps"])
            run = wrap(strategy, tf.function(lambda: [program()][:0]))
            while True:
                run()

    def traced_ahead(self):
        self.in_a_strategy(lambda strategy, train: tf.function(lambda: strategy.run(train)).get_concrete_function())


class Keras:
    def __init__(self, pipelined=True, steps_per_execution=2 * COUNT, as_dataset=False, **arguments):
        self.pipelined, self.steps, self.as_dataset, self.arguments = (
            pipelined,
            steps_per_execution,
            as_dataset,
            arguments,
        )

    def fit(self):
        keras, x = tf.keras, np.ones((2 * BATCH * self.steps * 2, 2), np.float32)
        configure(4 if self.pipelined else 2)
        with ipu.ipu_strategy.IPUStrategy().scope():
            model = keras.Sequential([keras.Input([2]), keras.layers.Dense(2), keras.layers.Dense(2)])
            if self.pipelined:
                model.set_pipeline_stage_assignment([0, 1])
            (model.set_pipelining_options if self.pipelined else model.set_gradient_accumulation_options)(COUNT)
            model.set_asynchronous_callbacks(True)
            model.compile(ipu_optim.sgd(1e-9).keras_optimizer(), "mse", steps_per_execution=self.steps)
            self.updates = lambda: int(model.optimizer.iterations)
            if self.as_dataset:
                dataset = tf.data.Dataset.from_tensor_slices((x, x)).batch(BATCH, drop_remainder=True)
                model.fit(dataset, **self.arguments)
            else:
                model.fit(x, x, None if "steps_per_epoch" in self.arguments else BATCH, **self.arguments)


if __name__ == "__main__":
    getattr(Pipeline(width=int([*sys.argv, 2][2])), sys.argv[1])()
