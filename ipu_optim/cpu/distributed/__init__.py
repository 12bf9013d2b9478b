"""Programs of several PopDist instances, run as one."""

from ipu_optim.cpu.distributed import host_collective_ops, popdist_strategy
from ipu_optim.cpu.distributed.host_collective_ops import allgather, allreduce, broadcast
