"""The FLOPs of one matrix product or convolution, from its shapes."""

from __future__ import annotations

import math
import re
from typing import Callable, Sequence

import tensorflow as tf


class UnknownShape(Exception):
    pass


def flops(op: tf.Operation) -> int:
    """Return 0 for any other op. As is usual, a convolution's padding counts as if it were data."""
    count = _MULTIPLY_ADDS.get(op.type)
    return 2 * count(op) if count else 0


def _dims(tensor: tf.Tensor) -> list[int]:
    if not tensor.shape.is_fully_defined():
        raise UnknownShape
    return tensor.shape.as_list()


def _size(tensor: tf.Tensor) -> int:
    return math.prod(_dims(tensor))


def _matmul(op: tf.Operation) -> int:
    is_transposed = op.get_attr("adj_x" if op.type.startswith("Batch") else "transpose_a")
    return _size(op.outputs[0]) * _dims(op.inputs[0])[-2 if is_transposed else -1]


def _einsum(op: tf.Operation) -> int:
    """Each element of the result sums over the labels that both operands have, and that it lacks."""
    operands, _, result = op.get_attr("equation").decode().partition("->")
    if len(op.inputs) < 2:
        return 0
    first, second = (_labelled(labels, _dims(x)) for labels, x in zip(operands.split(","), op.inputs))
    return _size(op.outputs[0]) * math.prod(size for x, size in first.items() if x in second and x not in result)


def _labelled(labels: str, dims: Sequence[int]) -> dict[str, int]:
    before, after = re.fullmatch(r"(\w*)(?:\.\.\.)?(\w*)", labels).groups()  # type: ignore[union-attr]
    return {**dict(zip(before, dims)), **dict(zip(after[::-1], dims[::-1]))}


def _convolutions(name: str, suffixes: Sequence[str], channel_axes: int) -> dict[str, Callable[[tf.Operation], int]]:
    """A convolution and both of its gradients do the same work: each output value takes one slice of the kernel."""

    def work(kernel: tf.Tensor, output: tf.Tensor) -> int:
        return _size(output) * math.prod(_dims(kernel)[:-channel_axes])

    return {
        name: lambda op: work(op.inputs[1], op.outputs[0]),
        **{f"{name}BackpropInput{end}": lambda op: work(op.inputs[1], op.inputs[2]) for end in suffixes},
        **{f"{name}BackpropFilter{end}": lambda op: work(op.outputs[0], op.inputs[2]) for end in suffixes},
    }


_MULTIPLY_ADDS: dict[str, Callable[[tf.Operation], int]] = {
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _matmul),
    "Einsum": _einsum,
    **_convolutions("Conv2D", ("", "V2"), 1),
    **_convolutions("Conv3D", ("V2",), 1),
    **_convolutions("DepthwiseConv2dNative", ("",), 2),
}
