"""Graphcore's additions to TensorFlow's tapes."""

from ipu_optim.cpu.eager import backprop
