"""A convolutional Keras model in two stages and on two replicas, trained in mixed precision on scikit-learn's digits.

python examples/pipelined_keras.py
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ipu_optim
from ipu_optim import ipu

keras = tf.keras
STAGES, REPLICAS, MICRO_BATCH, ACCUMULATED, EPOCHS = 2, 2, 10, 4, 8


def build_model() -> tf.keras.Model:
    """Call this in the scope of an `IPUStrategy`."""
    images = keras.Input([8, 8, 1])
    with keras.ipu.PipelineStage(0):
        x = keras.layers.Conv2D(16, 3, activation="relu")(images)
        x = keras.layers.Conv2D(32, 3, activation="relu")(x)
    with keras.ipu.PipelineStage(1):
        x = keras.layers.Dense(64, activation="relu")(keras.layers.Flatten()(x))
        return keras.Model(images, keras.layers.Dense(10, dtype="float32")(x))


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    images, labels = (images / 16).astype(np.float32).reshape(-1, 8, 8, 1), labels.astype(np.int32)
    # An IPU takes no partial batch, and each replica needs a whole number of updates.
    sizes = {"train_size": 1440, "test_size": 320}
    train_x, test_x, train_y, test_y = train_test_split(images, labels, **sizes, stratify=labels, random_state=0)

    config = ipu.config.IPUConfig()
    config.auto_select_ipus = STAGES * REPLICAS
    config.configure_ipu_system()
    tf.random.set_seed(0)
    keras.mixed_precision.set_global_policy("mixed_float16")
    function = ipu_optim.from_config(Path(__file__).with_suffix(".yaml"))

    with ipu.ipu_strategy.IPUStrategy().scope():
        model = build_model()
        model.print_pipeline_stage_assignment_summary()
        model.set_pipelining_options(gradient_accumulation_steps_per_replica=ACCUMULATED)
        model.compile(
            optimizer=function.keras_optimizer(),
            loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            metrics=["accuracy"],
            steps_per_execution=2 * ACCUMULATED,
        )
        model.fit(train_x, train_y, batch_size=MICRO_BATCH, epochs=EPOCHS, verbose=2)
        # The logs of `evaluate` are those of one replica, while `predict` returns every replica's share.
        predicted = model.predict(test_x, batch_size=MICRO_BATCH, verbose=0).argmax(axis=1)

    print(f"backend: {ipu_optim.backend()}")
    print(f"held-out accuracy: {np.mean(predicted == test_y):.1%}")


if __name__ == "__main__":
    main()
