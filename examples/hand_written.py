"""A pipeline with a hand-written optimizer function, to try `ipu-optim audit` on.

Its author meant Adam with an epsilon of 1e-6, and gradients that are clipped to a norm of 1.
"""

from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from ipu_optim import ipu

LOSS_SCALE, MICRO_BATCHES = 128, 4


_Wrapper: Any = ipu.optimizers.IpuOptimizer


class Clipping(_Wrapper):
    def apply_gradients(self, grads_and_vars: Any, global_step: Any = None, name: Any = None) -> tf.Operation:
        gradients, weights = zip(*grads_and_vars)
        return super().apply_gradients(zip(tf.clip_by_global_norm(gradients, 1.0)[0], weights), global_step, name)


def optimizer_function(loss: tf.Tensor) -> Any:
    optimizer = Clipping(tf.train.AdamOptimizer(0.01, epsilon=1e-6), "Clipping")
    optimizer = ipu.optimizers.CrossReplicaOptimizer(optimizer)
    return ipu.pipelining_ops.OptimizerFunctionOutput(optimizer, loss * LOSS_SCALE)


def dense(name: str, x: tf.Tensor, width: int) -> tf.Tensor:
    with tf.variable_scope(name, initializer=tf.glorot_uniform_initializer(seed=0)):
        return x @ tf.get_variable("kernel", [x.shape[-1], width]) + tf.get_variable("bias", [width])


def main() -> None:
    x = np.random.RandomState(0).randn(64, 2).astype(np.float32)
    dataset = tf.data.Dataset.from_tensor_slices((x, x[:, :1] * x[:, 1:])).batch(8, drop_remainder=True).repeat()
    infeed, outfeed = ipu.ipu_infeed_queue.IPUInfeedQueue(dataset), ipu.ipu_outfeed_queue.IPUOutfeedQueue()
    stages = [
        lambda x, y: (tf.tanh(dense("body", x, 16)), y),
        lambda hidden, y: tf.reduce_mean(tf.square(dense("head", hidden, 1) - y)),
    ]

    def program() -> tf.Operation:
        queues = {"infeed_queue": infeed, "outfeed_queue": outfeed}
        return ipu.pipelining_ops.pipeline(
            stages, MICRO_BATCHES, repeat_count=100, optimizer_function=optimizer_function, **queues
        )

    with ipu.scopes.ipu_scope("/device:IPU:0"):
        train = ipu.ipu_compiler.compile(program)
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = 4
    config.configure_ipu_system()
    with tf.Session() as session:
        session.run([tf.global_variables_initializer(), infeed.initializer])
        session.run(train)
        print(f"The last loss is {session.run(outfeed.dequeue())[-1].mean():.3f}.")


if __name__ == "__main__":
    with tf.Graph().as_default():
        main()
