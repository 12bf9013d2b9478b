"""Registers ops under the SDK's names and dtypes, through TensorFlow's C API. None has a kernel."""

import ctypes
import itertools
from pathlib import Path

import tensorflow as tf
from tensorflow.python.framework import op_def_library

_REDUCIBLE = "T: {half, float, int32}"
_CALL = ["x: Tin"], ["y: Tout"], ["Tin: list(type) >= 0", "Tout: list(type) >= 0"], True
# Inputs, outputs, attributes, and whether it is stateful.
SIGNATURES = {
    "IpuCrossReplicaSum": (["x: T"], ["y: T"], [_REDUCIBLE], False),
    "IpuCrossReplicaMean": (["x: T"], ["y: T"], [_REDUCIBLE], False),
    "IpuAssumeEqualAcrossReplicas": (["x: T"], ["y: T"], ["T: {half, float, int32, bool}"], False),
    "IpuPrintTensor": (["x: T"], [], [_REDUCIBLE], True),
    "GradientAccumulationCount": (["x: int32"], [], [], True),
    "GradientAccumulatorSink": (["x: T", "count: int32"], ["y: U"], ["T: {half, float}", "U: {half, float}"], True),
    **dict.fromkeys(["Pipeline", "PipelineStage", "PipelineStageBackward", "ResourceUpdate"], _CALL),
    **dict.fromkeys(["Function", "Repeat", "PopDatastreamInfeedDequeue", "PopDatastreamOutfeedEnqueue"], _CALL),
}
_payloads = {}
_keys = itertools.count()


def _register():
    (library,) = Path(tf.__file__).parent.glob("libtensorflow_framework.*2*")
    c = ctypes.CDLL(str(library))
    c.TF_NewOpDefinitionBuilder.restype = c.TF_NewStatus.restype = ctypes.c_void_p
    for name, (inputs, outputs, attributes, stateful) in SIGNATURES.items():
        builder = ctypes.c_void_p(c.TF_NewOpDefinitionBuilder(name.encode()))
        attributes = [*attributes, "payload: int", "stage_id: int"]
        for kind, specs in ("Input", inputs), ("Output", outputs), ("Attr", attributes):
            for spec in specs:
                getattr(c, f"TF_OpDefinitionBuilderAdd{kind}")(builder, spec.encode())
        c.TF_OpDefinitionBuilderSetIsStateful(builder, ctypes.c_bool(stateful))
        c.TF_OpDefinitionBuilderSetShapeInferenceFunction(builder, c.TF_ShapeInferenceContextSetUnknownShape)
        c.TF_RegisterOpDefinition(builder, ctypes.c_void_p(c.TF_NewStatus()))


def emit(kind, x, like=(), payload=None, stage_id=-1, **arguments):
    """Add an op whose outputs have the shapes of `like`, and return it."""
    if tf.executing_eagerly():
        raise tf.errors.NotFoundError(None, None, f"Could not find device for node: {kind}")
    key = next(_keys)
    _payloads[key] = payload
    if SIGNATURES[kind] is _CALL:
        arguments["Tout"] = [tensor.dtype for tensor in like]
    op = op_def_library._apply_op_helper(kind, x=x, payload=key, stage_id=stage_id, **arguments)[2]
    for output, tensor in zip(op.outputs, like):
        output.set_shape(tensor.shape)
    return op


def elementwise(kind, x):
    x = tf.convert_to_tensor(x)
    return emit(kind, x, [x]).outputs[0]


def payload_of(op):
    return _payloads[op.get_attr("payload")]


_register()
