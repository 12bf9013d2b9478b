"""A small network and its data."""

import contextlib

import numpy as np
import pytest

from ipu_optim._compat.keras import IS_KERAS_3, keras

keras_2 = pytest.mark.skipif(IS_KERAS_3, reason="concerns Keras 2")
keras_3 = pytest.mark.skipif(not IS_KERAS_3, reason="concerns Keras 3")

X = np.random.RandomState(0).randint(0, 5, (16, 3))  # Rows repeat, and their gradients are sparse.
Y = np.random.RandomState(1).randn(16, 2).astype(np.float32)
COSINE = {"schedule": "cosine", "initial": 0.05, "decay_steps": 10}


def network(optimizer, constraint=None, **options):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input([3], dtype="int32"),
            layers.Embedding(5, 4, name="table"),
            layers.Flatten(),
            layers.Dense(2, name="head", kernel_constraint=constraint),
        ]
    )
    model.set_weights([np.random.RandomState(2).randn(*w.shape) / 3 for w in model.weights])
    model.compile(optimizer=optimizer, loss="mse", **options)
    return model


def fit(model, epochs=1, batch_size=4, **options):
    model.fit(X, Y, batch_size=batch_size, epochs=epochs, shuffle=False, verbose=0, **options)
    return flat(model)


class LastTrained(keras.callbacks.Callback):
    """Keeps the weights after the last batch, since `fit` leaves any average in their place."""

    def on_train_batch_end(self, batch, logs=None):
        self.weights = flat(self.model)


def trained(model, **options):
    last = LastTrained()
    fit(model, callbacks=[last], **options)
    return last.weights


def flat(model):
    return np.concatenate([np.float32(w).ravel() for w in model.get_weights()])


@contextlib.contextmanager
def policy(name):
    keras.mixed_precision.set_global_policy(name)
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy("float32")
