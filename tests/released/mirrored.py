"""Checkpoints of optimizers under a mirrored strategy, which needs a process of its own for its two devices.

`python -m tests.released.mirrored store FOLDER`, run with a release's code, writes the fixtures. Without `store`, it
goes on from them. Either way it prints the weights after one more update.
"""

import json
import sys

import numpy as np
import tensorflow as tf

import ipu_optim


def in_a_loop(strategy, name, prefix, storing):
    with strategy.scope():
        weight, function = tf.Variable(0.0, name="w"), ipu_optim.get(name)(0.1)
        checkpoint, optimizer = tf.train.Checkpoint(w=weight, optimizer=function), function.optimizer()

    def update():
        optimizer.minimize(lambda: weight * weight + weight, var_list=[weight])

    step = tf.function(lambda: strategy.run(update))
    if storing:
        step(), step(), step()
        checkpoint.write(prefix)
    else:
        checkpoint.read(prefix)
    step()
    return [float(weight.numpy())]


def in_keras(strategy, prefix, storing):
    with strategy.scope():
        given = tf.keras.Input([1])
        model = tf.keras.Model(given, tf.keras.layers.Dense(1, kernel_initializer="ones", name="only")(given))
        model.compile(ipu_optim.adam(0.1).keras_optimizer(), tf.keras.losses.MeanSquaredError())
        checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)

    def fit():
        model.fit(np.float32([[0], [1], [2], [3]]), np.float32([[1], [4], [7], [9]]), 2, shuffle=False, verbose=0)

    if storing:
        fit()
        checkpoint.write(prefix)
    else:
        checkpoint.read(prefix)
    fit()
    return [weight.item() for weight in model.get_weights()]


if __name__ == "__main__":
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    two, folder, storing = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), sys.argv[-1], "store" in sys.argv
    numbers = [x for name in ("sgdm", "adam") for x in in_a_loop(two, name, f"{folder}/{name}", storing)]
    print(json.dumps([*numbers, *in_keras(two, f"{folder}/keras", storing)]))
