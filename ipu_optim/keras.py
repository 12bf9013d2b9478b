"""Import this module before loading a Keras model that was compiled with `keras_optimizer()`."""

from ipu_optim.adapters.keras import Optimizer

__all__ = ["Optimizer"]
