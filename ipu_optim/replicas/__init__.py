"""Ways of averaging over replicas, one to a file."""

from __future__ import annotations

import warnings
from typing import Protocol, Sequence

import tensorflow as tf

from ipu_optim.errors import IpuWarning
from ipu_optim.replicas import collectives, parameter_servers, strategy, workers
from ipu_optim.replicas.device import DeviceReplicas
from ipu_optim.replicas.processes import ProcessReplicas
from ipu_optim.targets import Target


class Replicas(Protocol):
    def mean(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Average float32 or float16 tensors over all replicas."""

    def count(self) -> tf.Tensor:
        """Return the total number of replicas, as a float32 scalar."""


def current(
    target: Target, synchronous: int | None, weights: Sequence[tf.Variable], applied_steps: tf.Variable
) -> Replicas:
    """Choose how the update that is being built averages, from where it is built.

    `synchronous` is the number of gradients that a `SyncReplicasOptimizer` around it has averaged.
    """
    if target.is_ipu:  # Under PopDist too, where the device's replicas span all processes.
        return DeviceReplicas(target)
    mirrored, joined = strategy.current(), workers.connected()
    if synchronous or parameter_servers.hold(weights):
        return parameter_servers.ServerReplicas(synchronous or 1)
    if mirrored:
        if joined:
            raise ValueError("Both a strategy and connect() or Horovod would average the gradients. Use one of them.")
        return strategy.StrategyReplicas(mirrored)
    if joined:
        return ProcessReplicas(DeviceReplicas(target), workers.summing(joined), joined.count, weights, applied_steps)
    cluster = collectives.described_cluster()
    if cluster and len(cluster.members) > 1:
        message = "TF_CONFIG names several workers, but this one trains alone. Call ipu_optim.connect() first."
        warnings.warn(message, IpuWarning, stacklevel=2)
    return DeviceReplicas(target)


def checked_count(replicas: Replicas, stated: int | None) -> tf.Tensor:
    """Return the number of replicas. A device may be configured after tracing, so the check is an op."""
    count = replicas.count()
    if stated is None:
        return count
    message = f"replicas is {stated} in the optimizer's options. Change it, or the IPU count. The program has"
    name = "replicas_option_differs_from_the_device"  # All that an IPU shows of a failed assertion.
    check = tf.debugging.Assert(tf.equal(count, stated), [message, tf.cast(count, tf.int32)], name=name)
    with tf.control_dependencies([check]):
        return tf.identity(count)
