"""Graphcore's wrappers around Keras optimizers: automatic loss scaling, and accumulation."""

from ipu_optim.cpu.keras.optimizers.als_optimizer import ALSGradientAccumulationOptimizer, ALSOptimizer
from ipu_optim.cpu.keras.optimizers.als_variants import ALSOptimizerAdam, ALSOptimizerRMSProp, ALSOptimizerSGD
from ipu_optim.cpu.keras.optimizers.gradient_accumulation_optimizer import GradientAccumulationOptimizer
