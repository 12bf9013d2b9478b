"""A two-stage classifier of scikit-learn's digits, with the optimizer that a config file chooses.

python examples/digits.py
python examples/digits.py --optimizer sgdm --learning-rate 0.1
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import tensorflow as tf
from rich.progress import Progress
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ipu_optim
from ipu_optim import ipu

MICRO_BATCH, UPDATES_PER_RUN, RUNS = 20, 20, 30


def train(optimizer_function: ipu_optim.OptimizerFunction) -> float:
    """Train a model, and return its accuracy on a fifth of the data that it has not seen."""
    images, labels = load_digits(return_X_y=True)
    images, labels = (images / 16).astype(np.float32), labels.astype(np.int32)
    train_x, test_x, train_y, test_y = train_test_split(images, labels, test_size=360, stratify=labels, random_state=0)

    config = ipu.config.IPUConfig()
    config.auto_select_ipus = 2  # One for each stage.
    ipu_optim.expose_overflow(config)  # In case the config asks for a dynamic loss scale.
    config.configure_ipu_system()
    strategy = ipu.ipu_strategy.IPUStrategy()

    with strategy.scope():
        hidden = tf.keras.layers.Dense(128, "relu", kernel_initializer=tf.keras.initializers.HeNormal(seed=1))
        output = tf.keras.layers.Dense(10, kernel_initializer=tf.keras.initializers.GlorotNormal(seed=2))
        hidden.build([None, 64])
        output.build([None, 128])

        def stage1(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return hidden(x), y

        def loss_stage(h: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
            return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, output(h)))

        def accuracy_stage(h: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
            return tf.reduce_mean(tf.cast(tf.equal(tf.argmax(output(h), 1, tf.int32), y), tf.float32))

        training = tf.data.Dataset.from_tensor_slices((train_x, train_y)).shuffle(len(train_y), seed=0).repeat()
        held_out = tf.data.Dataset.from_tensor_slices((test_x, test_y))
        train_feed, test_feed = infeed(training), infeed(held_out)
        losses, accuracies = ipu.ipu_outfeed_queue.IPUOutfeedQueue(), ipu.ipu_outfeed_queue.IPUOutfeedQueue()

        @tf.function(jit_compile=True)
        def learn() -> None:
            ipu.pipelining_ops.pipeline(
                [stage1, loss_stage],
                repeat_count=UPDATES_PER_RUN,
                infeed_queue=train_feed,
                outfeed_queue=losses,
                **optimizer_function.pipeline_kwargs,
            )

        @tf.function(jit_compile=True)
        def evaluate() -> None:
            ipu.pipelining_ops.pipeline(
                [stage1, accuracy_stage],
                gradient_accumulation_count=len(test_y) // MICRO_BATCH,
                infeed_queue=test_feed,
                outfeed_queue=accuracies,
            )

        with Progress() as progress:
            bar = progress.add_task("training", total=RUNS)
            for _ in range(RUNS):
                strategy.run(learn)
                progress.update(bar, advance=1, description=f"loss {np.mean(losses.dequeue()):.4f}")
        strategy.run(evaluate)
        return float(np.mean(accuracies.dequeue()))


def infeed(examples: tf.data.Dataset) -> ipu.ipu_infeed_queue.IPUInfeedQueue:
    queue = ipu.ipu_infeed_queue.IPUInfeedQueue(examples.batch(MICRO_BATCH, drop_remainder=True))
    _ = queue.initializer  # In eager mode, reading this starts the queue.
    return queue


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", nargs="?", default=Path(__file__).with_suffix(".yaml"))
    parser.add_argument("--optimizer", help=f"overrides the config: {', '.join(ipu_optim.available())}")
    parser.add_argument("--learning-rate", type=float, help="overrides the config")
    overrides = {key: value for key, value in vars(parser.parse_args()).items() if value is not None}
    try:
        optimizer_function = ipu_optim.from_config(overrides.pop("config"), **overrides)
    except ipu_optim.ConfigError as error:
        parser.error(str(error))
    print(f"backend: {ipu_optim.backend()}\noptimizer: {optimizer_function}")
    print(f"held-out accuracy: {train(optimizer_function):.1%}")


if __name__ == "__main__":
    main()
