"""Ways of averaging over replicas, one to a file."""

from __future__ import annotations

from typing import NoReturn, Protocol, Sequence

import tensorflow as tf

from ipu_optim.backend import choice
from ipu_optim.errors import ConfigError
from ipu_optim.replicas import environment, parameter_servers, popdist, strategy, workers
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
    on_servers = bool(synchronous) or parameter_servers.hold(weights)
    if target.is_ipu:
        if environment.several_workers() and not (on_servers or popdist.spans_processes()):
            _refuse_to_train_alone()
        return DeviceReplicas(target)
    mirrored, joined = strategy.current(), workers.connected()
    if on_servers:
        return parameter_servers.ServerReplicas(synchronous or 1)
    if joined:
        if mirrored:
            raise ValueError("Both a strategy and connect() or Horovod would average the gradients. Use one of them.")
        return ProcessReplicas(DeviceReplicas(target), workers.summing(joined), joined.count, weights, applied_steps)
    if not (mirrored and strategy.spans_processes(mirrored)) and environment.several_workers():
        _refuse_to_train_alone()
    return strategy.StrategyReplicas(mirrored) if mirrored else DeviceReplicas(target)


def _refuse_to_train_alone() -> NoReturn:
    fix = "Call ipu_optim.connect() first, or use a MultiWorkerMirroredStrategy."
    if choice().is_sdk:
        fix = (
            "On an IPU, PopDist takes the place of ipu_optim.connect(): start the program with poprun, give the "
            "IPUConfig to popdist.tensorflow.set_ipu_config, and make the update on the device."
        )
    problem = f"{environment.several_workers()}, but this one would train alone."
    raise ConfigError(f"{problem} {fix} {environment.HOW_TO_TRAIN_ALONE}")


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
