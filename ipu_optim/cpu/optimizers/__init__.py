"""Graphcore's wrappers around version 1 optimizers."""

from ipu_optim.cpu.gradient_accumulation import GradientAccumulationReductionMethod
from ipu_optim.cpu.optimizers.cross_replica_optimizer import CrossReplicaOptimizer
from ipu_optim.cpu.optimizers.gradient_accumulation_optimizer import (
    CrossReplicaGradientAccumulationOptimizerV2,
    GradientAccumulationOptimizerV2,
)
from ipu_optim.cpu.optimizers.ipu_optimizer import IpuOptimizer
from ipu_optim.cpu.optimizers.map_gradient_optimizer import MapGradientOptimizer
from ipu_optim.cpu.optimizers.sharded_optimizer import ShardedOptimizer
