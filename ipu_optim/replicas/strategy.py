"""TensorFlow's mirrored strategies. Each process makes the update once, and copies the result to its replicas."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf

from ipu_optim.backend import api
from ipu_optim.replicas.processes import packed_mean
from ipu_optim.targets import strategy_device

_v1 = tf.compat.v1.distribute
_MIRRORED = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    _v1.MirroredStrategy,
    _v1.experimental.MultiWorkerMirroredStrategy,
)


def current() -> tf.distribute.Strategy | None:
    """Return the strategy that replicates the caller. Graphcore's strategies leave that to the device."""
    strategy = tf.distribute.get_strategy()
    if isinstance(strategy, _MIRRORED):
        return strategy if strategy.num_replicas_in_sync > 1 else None
    on_the_device = strategy_device(strategy) or isinstance(strategy, api().ipu_strategy.IPUStrategy)
    if strategy.num_replicas_in_sync > 1 and not on_the_device:
        raise ValueError(
            f"ipu_optim cannot average over the replicas of a {type(strategy).__name__}. Use MirroredStrategy "
            "or MultiWorkerMirroredStrategy."
        )
    return None


def spans_processes(strategy: tf.distribute.Strategy) -> bool:
    return bool(strategy.num_replicas_in_sync > len(strategy.extended.worker_devices))


def update_once(update: Callable[[Any], tf.Operation], tensors: Any, changed: Sequence[tf.Variable]) -> tf.Operation:
    """Call `update` once in this process, with its replicas' mean of a structure of tensors.

    `update` changes only the first copy of each variable in `changed`, and the others follow here.
    """

    def merged(strategy: tf.distribute.Strategy, *values: Any) -> tf.Operation:
        with tf.device(strategy.extended.worker_devices[0]):
            means = [_local_mean(strategy.experimental_local_results(value)) for value in values]
            done = update(tf.nest.pack_sequence_as(tensors, means))
        copied = [done]
        with tf.control_dependencies([done]):
            for variable in changed:
                first, *others = strategy.experimental_local_results(strategy.extended.value_container(variable))
                copied += [other.assign(first, read_value=False) for other in others]
        return tf.group([op for op in copied if op is not None])

    context = tf.distribute.get_replica_context()
    if context is None:
        raise RuntimeError("Under a strategy, apply gradients inside strategy.run, where each replica has its own.")
    return context.merge_call(merged, args=tuple(tf.nest.flatten(tensors)))


def _local_mean(values: Sequence[Any]) -> tf.Tensor:
    first = tf.convert_to_tensor(values[0])
    if len(values) == 1 or not first.dtype.is_floating:  # An integer is a step, which replicas share.
        return first
    return tf.add_n([tf.cast(value, tf.float32) for value in values]) / len(values)


class StrategyReplicas:
    """What remains after `update_once`: the mean over the strategy's processes."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy

    def mean(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        strategy, devices = self._strategy, self._strategy.extended.worker_devices
        if not spans_processes(strategy):
            return list(tensors)

        def total(tensor: tf.Tensor) -> tf.Tensor:
            copies = strategy.experimental_distribute_values_from_function(lambda _: tensor)
            return strategy.experimental_local_results(strategy.extended.reduce_to("SUM", copies, devices[0]))[0]

        return packed_mean(tensors, total, strategy.num_replicas_in_sync)

    def count(self) -> tf.Tensor:
        return tf.constant(float(self._strategy.num_replicas_in_sync))
