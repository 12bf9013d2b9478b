import enum

import tensorflow as tf

from ._functions import call, trace
from ._ops import emit
from .cross_replica_ops import cross_replica_mean


class GradientAccumulationReductionMethod(enum.Enum):
    SUM = 0
    MEAN = 1
    RUNNING_MEAN = 2

    @classmethod
    def parse(cls, method):
        if not isinstance(method, cls) and str(method).upper() not in cls.__members__:
            raise ValueError(f"Cannot parse {method} as a GradientAccumulationReductionMethod.")
        return method if isinstance(method, cls) else cls[method.upper()]


def _accumulate_then_apply(pairs, count, dtype, method, apply):
    """Give each gradient an accumulator, and trace `apply` on the totals into the weight update's function."""
    totals = []
    for gradient, variable in pairs:
        if gradient is not None:
            gradient = tf.convert_to_tensor(gradient)
            wanted = variable.dtype if dtype is None else dtype if isinstance(dtype, tf.DType) else dtype(variable)
            op = emit("GradientAccumulatorSink", gradient, [variable], method.name, count=count, U=wanted.base_dtype)
            gradient = op.outputs[0]
        totals.append((gradient, variable))

    def update(own_count):
        emit("GradientAccumulationCount", own_count)
        return tf.group(apply(totals))

    return call("ResourceUpdate", *trace("update", update, [count], capture_tensors=True))


class IpuOptimizer(tf.compat.v1.train.Optimizer):
    def __init__(self, opt, name="IpuOptimizer"):
        super().__init__(False, name)
        self._opt = opt

    def compute_gradients(self, loss, var_list=None, **kwargs):
        return self._opt.compute_gradients(loss, var_list=var_list, **kwargs)


class CrossReplicaOptimizer(IpuOptimizer):
    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        means = [(g if g is None else cross_replica_mean(g), v) for g, v in grads_and_vars]
        return self._opt.apply_gradients(means, global_step, name)


class GradientAccumulationOptimizerV2(IpuOptimizer):
    def __init__(self, opt, num_mini_batches, dtype=None, reduction_method="sum"):
        super().__init__(opt)
        self._num_mini_batches, self._dtype = num_mini_batches, dtype
        self._reduction_method = GradientAccumulationReductionMethod.parse(reduction_method)

    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        def apply(totals):
            return self._opt.apply_gradients(totals, global_step, name)

        count = tf.constant(self._num_mini_batches)
        return _accumulate_then_apply(grads_and_vars, count, self._dtype, self._reduction_method, apply)
