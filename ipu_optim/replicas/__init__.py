"""Ways of averaging over replicas, one to a file."""

from __future__ import annotations

from typing import Protocol, Sequence

import tensorflow as tf

from ipu_optim.replicas.device import DeviceReplicas


class Replicas(Protocol):
    def mean(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Average float32 tensors over all replicas."""

    def count(self) -> tf.Tensor:
        """Return the total number of replicas, as a float32 scalar."""


def current() -> Replicas:
    return DeviceReplicas()


def checked_count(replicas: Replicas, stated: int | None) -> tf.Tensor:
    """Return the number of replicas. A device may be configured after tracing, so the check is an op."""
    count = replicas.count()
    if stated is None:
        return count
    message = f"replicas is {stated} in the optimizer's options. Change it, or the IPU count. The program has"
    with tf.control_dependencies([tf.debugging.Assert(tf.equal(count, stated), [message, tf.cast(count, tf.int32)])]):
        return tf.identity(count)
