import tensorflow as tf
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.framework import func_graph

from . import cross_replica_ops
from ._device import launch
from ._functions import xla_context

_DEVICE = "/device:CPU:0"


class _Strategy(distribute_lib.StrategyV1):
    def run(self, fn, args=(), kwargs=None, options=None):
        if not hasattr(fn, "get_concrete_function"):
            raise ValueError("IPUStrategyV1.run(fn, ...) does not support eager execution.")
        with self.scope(), distribute_lib.ReplicaContext(self, replica_id_in_sync_group=0), xla_context():
            function = fn.get_concrete_function(*args, **(kwargs or {}))
        tensors = [x for x in tf.nest.flatten([args, kwargs or {}]) if isinstance(x, tf.Tensor)]
        outputs, _ = launch(function.graph, [*tensors, *function.captured_inputs])
        return func_graph.pack_sequence_as(function.structured_outputs, outputs) if outputs else None


class _DeviceReductions:
    """A strategy's reductions are collectives over the device's replicas, which it otherwise knows nothing of."""

    def _reduce_to(self, reduce_op, value, destinations, options):
        mean = reduce_op == tf.distribute.ReduceOp.MEAN
        return (cross_replica_ops.cross_replica_mean if mean else cross_replica_ops.cross_replica_sum)(value)

    def _batch_reduce_to(self, reduce_op, value_destination_pairs, options):
        return [self._reduce_to(reduce_op, value, to, options) for value, to in value_destination_pairs]

    def non_slot_devices(self, var_list):
        return _DEVICE


class _Extended(_DeviceReductions, distribute_lib.StrategyExtendedV1):
    _num_replicas_in_sync = 1
    worker_devices = parameter_devices = (_DEVICE,)

    def _create_variable(self, next_creator, **kwargs):
        return next_creator(**kwargs)

    def _update(self, var, fn, args, kwargs, group):
        return self._update_non_slot(var, fn, (var, *args), kwargs, group)

    def _update_non_slot(self, colocate_with, fn, args, kwargs, group):
        with distribute_lib.UpdateContext(colocate_with):
            result = fn(*args, **kwargs)
        return result if group else tf.nest.map_structure(self._local_results, result)

    def _local_results(self, value):
        return (value,)

    def value_container(self, value):
        return value

    def _get_local_replica_id(self, replica_id_in_sync_group):
        return replica_id_in_sync_group

    def _in_multi_worker_mode(self):
        return False


class IPUStrategy(_Strategy):
    def __init__(
        self,
        ipu_device="/device:IPU:0",
        cpu_device=_DEVICE,
        enable_dataset_iterators=True,
        enable_keras_extensions=True,
    ):
        super().__init__(_Extended(self))
