"""Import this module before loading a Keras model that was compiled with `keras_optimizer()`."""

from ipu_optim import optimizers  # noqa: F401  (importing the optimizers registers them)
from ipu_optim.factory import keras_class

Optimizer = keras_class()

__all__ = ["Optimizer"]
