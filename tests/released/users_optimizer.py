"""A user's module, which a stored pickle names."""

import tensorflow as tf

import ipu_optim


@ipu_optim.register("signum")
def signum(learning_rate, momentum: float = 0.9):
    def update(w, m):
        m = momentum * m + w.gradient
        return w.value - learning_rate * tf.sign(m) / w.scalars["t"], m

    return ipu_optim.UpdateRule("Signum", update, {"m": 0.0}, scalars={"t": (1.0, lambda scalars: scalars["t"] + 1)})
