"""What each op does: to a float16 value, and among replicas. One that is not listed computes, and is rounded."""

from __future__ import annotations

from typing import Any, Iterator

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import functions, markers
from ipu_optim.cpu._engine.passes.library import Library

HALF, FLOAT = tf.float16.as_datatype_enum, tf.float32.as_datatype_enum


def _named(text: str) -> frozenset[str]:
    return frozenset(text.split())


_MOVING = _named(
    """
    BatchToSpace BatchToSpaceND BroadcastTo Concat ConcatV2 Const DeepCopy DepthToSpace Diag DiagPart DynamicPartition
    DynamicStitch EnsureShape ExpandDims ExtractImagePatches FakeParam Fill Gather GatherNd GatherV2 Identity IdentityN
    IsFinite IsInf IsNan MatrixBandPart MatrixDiagPartV3 MatrixDiagV3 MatrixSetDiagV3 MirrorPad OneHot OnesLike Pack Pad
    PadV2 PlaceholderWithDefault PreventGradient Rank Reshape ReverseSequence ReverseV2 Roll Select SelectV2 Shape
    ShapeN Size Slice Snapshot SpaceToBatch SpaceToBatchND SpaceToDepth Split SplitV Squeeze StopGradient StridedSlice
    StridedSliceGrad TensorScatterUpdate TensorStridedSliceUpdate Tile Transpose Unpack ZerosLike
    """
)
_EXACT = _named(
    """
    Abs Ceil ClipByValue Floor Max MaxPool MaxPool3D MaxPoolV2 Maximum Min Minimum Neg Relu Relu6 Relu6Grad ReluGrad
    Rint Round Sign TopKV2 MaxPoolWithArgmax SegmentMax SegmentMaxV2 SegmentMin SegmentMinV2 UnsortedSegmentMax
    UnsortedSegmentMin
    """
)
"""These compute, but each result is a float16 if the operands are."""
_BY_THE_BIT = _named(
    """
    AsString Bitcast DecodePaddedRaw DecodeRaw Fingerprint NextAfter ParseTensor PyFuncStateless SerializeTensor
    StringFormat
    """
)
DIVIDING = _named("Div FloorDiv Inv Log RealDiv Reciprocal Rsqrt SqrtGrad Xdivy Xlogy")
"""An infinite result of these is a division by zero."""
EXPLODING = _named("Cosh Cumprod Exp Expm1 Log1p Pow Prod Sinh")
"""These can overflow even float32, from float16 operands."""
BOUNDED = _named("AvgPool AvgPool3D Cos Elu Erf Erfc Mean Sigmoid Sin Softmax Softsign Sqrt Tanh")
"""These cannot overflow."""
FROM_LOWEST = _named("MaxPool MaxPool3D MaxPoolV2 MaxPoolWithArgmax SegmentMaxV2 UnsortedSegmentMax")
FROM_HIGHEST = _named("SegmentMinV2 UnsortedSegmentMin")
"""These start from their type's lowest or highest finite value, which is their result where there is no other."""
FEEDS = functions.INFEEDS + functions.QUEUES


def has_half(node: Any) -> bool:
    return any(attr.type == HALF or HALF in attr.list.type for attr in node.attr.values())


def uses_float16(library: Library) -> bool:
    return any(map(has_half, library.nodes()))


def is_collective_sum(node: Any) -> bool:
    return bool(node.op.startswith(("CollectiveReduce", "HorovodAllreduce"))) or markers.is_process_sum(node)


def is_all_reduce(node: Any) -> bool:
    return markers.kind(node) == markers.SUM or is_collective_sum(node)


def is_per_process(node: Any) -> bool:
    """Whether a node talks to other processes."""
    return bool(node.op.startswith(("Collective", "Horovod"))) or markers.is_process_sum(node)


def joins_replicas(node: Any) -> bool:
    """Whether all replicas must reach a node together: a feed, or a sum over replicas or processes."""
    return node.op in FEEDS or markers.kind(node) == markers.SUM or is_per_process(node)


def runs_once(node: Any) -> bool:
    """Whether one op serves all replicas."""
    return is_per_process(node) or markers.is_outfeed(node)


def is_pure(node: Any) -> bool:
    """Whether a node maps numbers to numbers, whatever type holds them. Variables, feeds and random ops do not."""
    special = node.op in _BY_THE_BIT or node.op.startswith(("Stateless", "Xla")) or any(functions.named_by(node))
    if special or _compat.is_stateful(node.op):
        return False
    return not any(dtype in (tf.resource, tf.variant) for _, dtype in (*inputs(node), *outputs(node)))


def takes_float32(node: Any) -> bool:
    """Whether an op's definition allows float32 wherever this node has float16."""
    definition = _compat.op_def(node.op)
    allowed = [
        a.allowed_values.list.type for a in definition.attr if a.name in node.attr and node.attr[a.name].type == HALF
    ]
    fixed = [argument.type for argument in (*definition.input_arg, *definition.output_arg)]
    return HALF not in fixed and all(FLOAT in types for types in allowed if types)


def computes(node: Any) -> bool:
    return is_all_reduce(node) or (node.op not in _MOVING and is_pure(node))


def rounds(node: Any) -> bool:
    """Whether a node has a float16 result that the exact one may differ from."""
    from_a_byte = node.op == "Cast" and tf.as_dtype(node.attr["SrcT"].type).size == 1
    return computes(node) and not (is_exact(node) or from_a_byte) and any(t == tf.float16 for _, t in outputs(node))


def is_exact(node: Any) -> bool:
    return node.op in _EXACT


def inputs(node: Any) -> list[tuple[str, tf.DType]]:
    """Return the references to a node's operands, and their dtypes."""
    dtypes = [dtype for argument in _compat.op_def(node.op).input_arg for dtype in _dtypes(node, argument)]
    return list(zip(functions.data_inputs(node), dtypes))


def outputs(node: Any) -> Iterator[tuple[str, tf.DType]]:
    for argument in _compat.op_def(node.op).output_arg:
        for index, dtype in enumerate(_dtypes(node, argument)):
            yield f"{node.name}:{argument.name}:{index}", dtype


def _dtypes(node: Any, argument: Any) -> list[tf.DType]:
    def attribute(name: str) -> Any:
        defaults = (attr.default_value for attr in _compat.op_def(node.op).attr if attr.name == name)
        return node.attr[name] if name in node.attr else next(defaults)

    if argument.type_list_attr:
        return [tf.as_dtype(each) for each in attribute(argument.type_list_attr).list.type]
    dtype = tf.as_dtype(argument.type or attribute(argument.type_attr).type)
    return [dtype] * (attribute(argument.number_attr).i if argument.number_attr else 1)
