"""Programs around a hand-written optimizer. Each has a kernel and a bias in two layers, and would train if it could."""

import numpy as np
import tensorflow as tf

from ipu_optim import ipu
from ipu_optim._compat.keras import keras

v1 = tf.compat.v1
Output = ipu.pipelining_ops.OptimizerFunctionOutput
X = np.ones((64, 2), np.float32)


def configure(ipus):
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = ipus
    config.configure_ipu_system()


def dense(name, x, dtype=tf.float32):
    with v1.variable_scope(name, use_resource=True, reuse=v1.AUTO_REUSE):
        kernel, bias = v1.get_variable("kernel", [2, 2], dtype), v1.get_variable("bias", [2], dtype)
        return tf.matmul(tf.cast(x, dtype), kernel) + bias


def _in_a_session(build, ipus):
    """As in most such programs, the system is configured after the graph is built."""
    with tf.Graph().as_default():
        infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(tf.data.Dataset.from_tensors(X[:2]).repeat())
        rate = v1.placeholder(tf.float32, [], name="rate")
        with ipu.scopes.ipu_scope("/device:IPU:0"):
            train = ipu.ipu_compiler.compile(lambda rate: build(rate, infeed), [rate])
        configure(ipus)
        with v1.Session() as session:
            session.run([v1.global_variables_initializer(), infeed.initializer])
            session.run(train, {rate: 0.1})
    raise AssertionError("The program has trained.")


def pipeline(function, *, count=4, replicas=2, last=lambda rate, loss: loss, dtype=tf.float32, **options):
    def build(rate, infeed):
        stages = [
            lambda rate, x: (rate, dense("body", x, dtype)),
            lambda rate, h: last(rate, tf.reduce_mean(tf.cast(dense("head", h, dtype), tf.float32) ** 2)),
        ]
        queues = {"infeed_queue": infeed, "outfeed_queue": ipu.ipu_outfeed_queue.IPUOutfeedQueue()}
        arguments = {"gradient_accumulation_count": count, "optimizer_function": function, **options}
        return ipu.pipelining_ops.pipeline(stages, inputs=[rate], **queues, **arguments)

    return lambda: _in_a_session(build, 2 * replicas)


def loop(minimize, *, replicas=2):
    """`minimize` takes the rate and the loss."""

    def build(rate, infeed):
        def body(x):
            return minimize(rate, tf.reduce_mean(dense("head", dense("body", x)) ** 2))

        return ipu.loops.repeat(8, body, infeed_queue=infeed)

    return lambda: _in_a_session(build, replicas)


def model(optimizer, *, pipelined=True, count=4, replicas=2, method="sum"):
    def program():
        configure(replicas * (2 if pipelined else 1))
        with ipu.ipu_strategy.IPUStrategy().scope():
            layers = [keras.layers.Dense(2, name=name) for name in ("body", "head")]
            made = keras.Sequential([keras.Input([2]), *layers], name="net")
            if pipelined:
                made.set_pipeline_stage_assignment([0, 1])
            setter = made.set_pipelining_options if pipelined else made.set_gradient_accumulation_options
            setter(gradient_accumulation_steps_per_replica=count, gradient_accumulation_reduction_method=method)
            made.compile(optimizer(), "mse", steps_per_execution=count)
            made.fit(X, X, batch_size=2, verbose=0)
        raise AssertionError("The program has trained.")

    return program


class Mapped(ipu.optimizers.IpuOptimizer):
    """Changes the list of gradients after the accumulation, or with `each` that of every micro-batch."""

    def __init__(self, optimizer, change, *, each=False):
        super().__init__(optimizer, "Mapped")
        self._change, self._each = change, each

    def _changed(self, pairs):
        gradients, weights = zip(*pairs)
        return list(zip(self._change(list(gradients), weights), weights))

    def compute_gradients(self, loss, var_list=None, **kwargs):
        pairs = self._opt.compute_gradients(loss, var_list=var_list, **kwargs)
        return self._changed(pairs) if self._each else pairs

    def apply_gradients(self, pairs, global_step=None, name=None):
        return self._opt.apply_gradients(pairs if self._each else self._changed(pairs), global_step, name)


class OwnAdam(v1.train.Optimizer):
    """As people write it: with variables of its own, and decay that spares the biases."""

    def __init__(self, rate, *, corrected=False, decay=0.0, layerwise=False):
        super().__init__(False, "Own")
        self.learning_rate, self.epsilon = rate, 1e-6
        self.corrected, self.decay, self.layerwise = corrected, decay, layerwise

    def apply_gradients(self, pairs, global_step=None, name=None):
        def state(name, shape):
            return v1.get_variable(name, shape, initializer=v1.zeros_initializer(), trainable=False)

        t, done = state("t", []).assign_add(1.0), []
        for gradient, weight in pairs:
            name = weight.name.partition(":")[0]
            m, v = state(f"{name}/m", weight.shape), state(f"{name}/v", weight.shape)
            m, v = m.assign(0.8 * m + 0.2 * gradient), v.assign(0.98 * v + 0.02 * gradient**2)
            m, v = (m / (1 - 0.8**t), v / (1 - 0.98**t)) if self.corrected else (m, v)
            step = m / (tf.sqrt(v) + self.epsilon) + (0.0 if "bias" in name else self.decay * weight)
            if self.layerwise and "bias" not in name:
                sizes = tf.norm(weight), tf.norm(step)
                step *= tf.where(tf.minimum(*sizes) > 0, sizes[0] / tf.maximum(sizes[1], 1e-30), 1.0)
            done.append(weight.assign_sub(self.learning_rate * step))
        with tf.control_dependencies(done):
            return tf.no_op() if global_step is None else global_step.assign_add(1, read_value=False)
