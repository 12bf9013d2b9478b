"""The device: an interpreter that runs each op once per replica, each with variables of its own.

A value is a list with one tensor per replica.
"""

import collections

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.ops import resource_variable_ops

from . import _poplar, _rules, config, utils
from ._functions import called_by, live_ops
from ._ops import payload_of


class Log:
    """What tests may ask about the runs so far."""

    def __init__(self):
        self.printed, self.collectives, self.programs = [], [], []
        self.replicas_diverged = False
        self.random = np.random.RandomState(0)


log = Log()


def launch(graph, arguments):
    """Copy variables to the device, run a program, and copy replica 0's back. Return its outputs and an op."""
    handles = {i: x for i, x in enumerate(arguments) if x.dtype == tf.resource}
    dtypes = {i: _dtype_in(graph.inputs[i]) for i in handles}
    values = [
        tf.raw_ops.ReadVariableOp(resource=x, dtype=dtypes[i]) if i in handles else x for i, x in enumerate(arguments)
    ]

    def run(*arrays):
        with context.eager_mode():
            device = _Device(graph, arrays)
            if device.only_compiles:
                zeros = [np.zeros(x.shape, x.dtype.as_numpy_dtype) for x in graph.outputs]
                return [True, *zeros, *(np.zeros_like(arrays[i]) for i in handles)]
            _poplar.log_run()
            copies = {i: [resource_variable_ops.ResourceVariable(arrays[i]) for _ in device.replicas] for i in handles}
            inputs = [
                [copy.handle for copy in copies[i]] if i in handles else [tf.constant(array)] * len(device.replicas)
                for i, array in enumerate(arrays)
            ]
            outputs = device.call(graph, inputs)
            final = [
                [tf.raw_ops.ReadVariableOp(resource=h, dtype=dtypes[i]).numpy() for h in inputs[i]] for i in handles
            ]
            log.replicas_diverged |= any(x.tobytes() != each[0].tobytes() for each in final for x in each)
            return [True, *(each[0].numpy() for each in outputs), *(each[0] for each in final)]

    types = [tf.bool, *(x.dtype for x in graph.outputs), *dtypes.values()]
    if tf.executing_eagerly():
        results = [tf.constant(x) for x in run(*(value.numpy() for value in values))]
    else:
        results = tf.numpy_function(run, values, types)
    split = 1 + len(graph.outputs)
    stored = [tf.raw_ops.AssignVariableOp(resource=h, value=x) for h, x in zip(handles.values(), results[split:])]
    return results[1:split], None if tf.executing_eagerly() else tf.group(results[0], *stored)


def _either_neighbour(x):
    with np.errstate(all="ignore"):
        near = x.astype(np.float16)
        far = np.nextafter(near, np.where(x > near, np.inf, -np.inf).astype(np.float16))
        odds = np.abs(x - near) / np.abs(far.astype(np.float32) - near)
        return np.where(log.random.uniform(size=np.shape(x)) < odds, far, near)


def _dtype_in(handle):
    return tf.as_dtype(resource_variable_ops.get_resource_handle_data(handle).shape_and_type[0].dtype)


def _attributes(op):
    """Return an op's attributes as eager execution takes them."""

    def plain(value):
        if isinstance(value, list):
            return [plain(item) for item in value]
        return value.as_datatype_enum if isinstance(value, tf.DType) else value

    return tuple(x for attribute in op.op_def.attr for x in (attribute.name, plain(op.get_attr(attribute.name))))


class _Device:
    def __init__(self, graph, arrays):
        (settings,) = config.get_ipu_config()
        if not hasattr(graph, "_replicas"):
            graph._replicas = _rules.check(graph, settings)
            _poplar.compile_program(settings, arrays)
            log.programs.append(graph)
        self.only_compiles = _poplar.only_compiles(settings)
        if graph._replicas > 1 and utils.running_on_ipu_model():
            _rules.refuse("Unimplemented", "The IPU Model cannot run replicas.")
        self.replicas = range(graph._replicas)
        self._behaviour = settings.floating_point_behaviour
        self._stable = settings.experimental.enable_prng_stability
        self._runs, self._serial = collections.Counter(), 1
        self._totals, self._stage_inputs, self._dequeued = {}, {}, {}
        self._replaying = False  # A backward stage computes its forward stage again, from the same element.

    def call(self, graph, inputs, fed=(), results=None):
        values = {tensor.name: value for tensor, value in (*zip(graph.inputs, inputs), *fed)}
        plans = graph._plans = getattr(graph, "_plans", {})
        if id(results) not in plans:
            ops = [op for op in live_ops(graph, results) if op.type not in ("Placeholder", "NoOp")]
            plans[id(results)] = [(op, [x.name for x in op.inputs], [x.name for x in op.outputs], {}) for op in ops]
        for op, taken, given, cache in plans[id(results)]:
            special, arguments = getattr(self, f"_{op.type}", None), [values[name] for name in taken]
            values.update(
                zip(given, (special(op, *arguments) or ()) if special else self._kernel(op, arguments, cache))
            )
        return [values[tensor.name] for tensor in (graph.outputs if results is None else results)]

    def _kernel(self, op, inputs, cache):
        if not cache:
            constant = op.type == "Const"
            cache["value"] = tf.constant(tf.make_ndarray(op.get_attr("value"))) if constant else None
            cache["attributes"] = None if constant else _attributes(op)
        if cache["value"] is not None:
            return [[cache["value"]] * len(self.replicas)]
        each = []
        for replica in self.replicas:
            operands = [value[replica] for value in inputs]
            if self._behaviour.div0 and op.type in ("RealDiv", "DivNoNan") and not np.all(operands[1]):
                _rules.refuse("Internal", f"Floating point exception: {op.name} divides by zero.")
            outputs = execute.execute(
                op.type.encode(), len(op.outputs), operands, cache["attributes"], context.context()
            )
            each.append([self._rounded(x) for x in outputs or ()])
        return [list(value) for value in zip(*each)]

    def _rounded(self, x):
        """An IPU's float16 has no infinity."""
        if x.dtype != tf.float16 or not np.isinf(x).any():
            return x
        if self._behaviour.oflo or (self._behaviour.nanoo and self._behaviour.inv):
            _rules.refuse("Internal", "Floating point exception: float16 overflow.")
        return tf.constant(
            np.where(np.isinf(x), np.nan if self._behaviour.nanoo else np.sign(x) * 65504, x), tf.float16
        )

    def _Cast(self, op, value):
        """Of all that an IPU may round stochastically, this one does casts."""
        scoped = op.node_def.attr["_stochastic_rounding"].b if "_stochastic_rounding" in op.node_def.attr else None
        stochastic = self._behaviour.esr == 1 if scoped is None else scoped
        if stochastic and (op.inputs[0].dtype, op.outputs[0].dtype) == (tf.float32, tf.float16):
            shared = self._stable and all(np.array_equal(x, value[0]) for x in value)
            drawn = [tf.constant(_either_neighbour(x.numpy())) for x in value]
            value = drawn[:1] * len(value) if shared else drawn
        return [[self._rounded(tf.cast(x, op.outputs[0].dtype)) for x in value]]

    def _Function(self, op, *inputs):
        return self.call(called_by(op)[0], inputs)

    _PartitionedCall = _StatefulPartitionedCall = _Function

    def _If(self, op, condition, *inputs):
        if len({bool(x) for x in condition}) > 1:
            _rules.refuse("Internal", f"The replicas take different branches of {op.name}.")
        return self.call(called_by(op)[0 if condition[0] else 1], inputs)

    _StatelessIf = _If

    def _Assert(self, op, condition, *data):
        if not all(condition):  # The IPU's own kernel shows the op's name, and none of its data.
            _rules.refuse("Internal", f"Assertion op {op.name} failed.")

    def _Repeat(self, op, *inputs):
        for _ in range(payload_of(op).count):
            outputs = self.call(payload_of(op).graph, inputs)
            inputs = [*outputs, *inputs[len(outputs) :]]
        return outputs

    def _Pipeline(self, op, count, *inputs):
        pipeline = payload_of(op)
        _rules.check_count(int(count[0]), pipeline, *config.get_ipu_config())
        self._serial = pipeline.serial  # Each stage is a loop of that length, inside which gradients are summed.
        for _ in range(int(count[0]) * pipeline.serial * pipeline.repeats):
            self.call(pipeline.graph, [count, *inputs])

    def _PipelineStage(self, op, *inputs):
        self._stage_inputs[op] = inputs
        return self.call(payload_of(op).graph, inputs)

    def _PipelineStageBackward(self, op, *seeds):
        stage = payload_of(op)
        self._replaying = True
        outputs = self.call(stage.graph, self._stage_inputs[stage.forward], zip(stage.seeds, seeds), stage.results)
        self._replaying = False
        return outputs

    def _GradientAccumulatorSink(self, op, gradients, count):
        n, count = self._runs[op] % (int(count[0]) * self._serial), int(count[0])
        self._runs[op] += 1
        kept, share = {"SUM": (1, 1), "MEAN": (1, 1 / count), "RUNNING_MEAN": (n / (n + 1), 1 / (n + 1))}[
            payload_of(op)
        ]
        terms = [tf.cast(gradient, tf.float32) * share for gradient in gradients]  # One fused, scaled addition.
        totals = [tf.cast(x, tf.float32) * kept + term for x, term in zip(self._totals[op], terms)] if n else terms
        self._totals[op] = [self._rounded(tf.cast(total, op.outputs[0].dtype)) for total in totals]
        return [self._totals[op]]

    def _ResourceUpdate(self, op, count, *inputs):
        self._runs[op] += 1
        if self._runs[op] % (int(count[0]) * self._serial) == 0:
            self.call(payload_of(op).graph, [count, *inputs])

    def _GradientAccumulationCount(self, op, count):
        pass

    def _IpuCrossReplicaSum(self, op, value):
        log.collectives.append(tuple(value[0].shape))
        return [[self._rounded(tf.add_n(value))] * len(value)]

    def _IpuCrossReplicaMean(self, op, value):
        return self._IpuCrossReplicaSum(op, [x / len(value) for x in value])

    def _IpuAssumeEqualAcrossReplicas(self, op, value):
        return [value]

    def _IpuPrintTensor(self, op, value):
        log.printed.append((payload_of(op), value[0].numpy()))

    def _PopDatastreamInfeedDequeue(self, op):
        if not self._replaying:
            self._dequeued[op] = [list(value) for value in zip(*(payload_of(op)._next() for _ in self.replicas))]
        return self._dequeued[op]

    def _PopDatastreamOutfeedEnqueue(self, op, *values):
        payload_of(op)._entries.append([np.stack(x) if len(x) > 1 else x[0].numpy() for x in values])
