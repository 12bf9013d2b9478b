"""The strategy of programs that `poprun` can start."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import markers, program
from ipu_optim.cpu._poplar import popdist
from ipu_optim.cpu.config import IPUConfig
from ipu_optim.cpu.ipu_strategy import IPUStrategyV1
from ipu_optim.cpu.ops.cross_replica_ops import cross_replica_mean, cross_replica_sum


class PopDistStrategy(IPUStrategyV1):
    """An `IPUStrategy` that reports all replicas as in sync, so that Keras divides the loss by their number."""

    def __init__(
        self,
        ipu_device: str = "/device:IPU:0",
        add_ipu_cross_replica_reductions: bool = True,
        enable_dataset_iterators: bool = True,
        enable_keras_extensions: bool = True,
    ) -> None:
        super().__init__(
            ipu_device,
            enable_dataset_iterators=enable_dataset_iterators,
            enable_keras_extensions=enable_keras_extensions,
        )
        _compat.override_reduction(self, _reduce if add_ipu_cross_replica_reductions else lambda _, value: value)

    @property
    def num_replicas_in_sync(self) -> int:
        return popdist.getNumTotalReplicas()

    def update_ipu_config(self, config: IPUConfig) -> None:
        distribution = config.experimental.multi_replica_distribution
        distribution.process_count, distribution.process_index = popdist.getNumInstances(), popdist.getInstanceIndex()


def _reduce(reduce_op: tf.distribute.ReduceOp, value: Any) -> Any:
    if not program.is_tracing():
        return value
    expected, actual = popdist.getNumTotalReplicas(), markers.replica_count()
    message = (
        f"PopDist counts {expected} replica(s), by which losses are divided, but the program has another number. Set "
        "auto_select_ipus first, and then call popdist.tensorflow.set_ipu_config(config, ipus_per_replica=...)."
    )
    check = tf.raw_ops.Assert(condition=tf.equal(actual, expected), data=[message], name=markers.OWN_CHECK)
    with tf.control_dependencies([check]):
        return (cross_replica_mean if reduce_op == tf.distribute.ReduceOp.MEAN else cross_replica_sum)(value)
