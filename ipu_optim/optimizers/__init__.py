"""The built-in optimizers. Importing a module registers its factory."""

from ipu_optim.optimizers.adagrad import adagrad
from ipu_optim.optimizers.adam import adam, adaml, adamw
from ipu_optim.optimizers.lamb import lamb
from ipu_optim.optimizers.lars import lars
from ipu_optim.optimizers.nadam import nadam
from ipu_optim.optimizers.rmsprop import rmsprop
from ipu_optim.optimizers.sgd import sgd, sgdm

__all__ = ["adagrad", "adam", "adaml", "adamw", "lamb", "lars", "nadam", "rmsprop", "sgd", "sgdm"]
