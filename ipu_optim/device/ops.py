"""Which of TensorFlow's ops an IPU compiles, for which dtypes, and which of their inputs it must know beforehand.

`X/` stands for `tensorflow/compiler/tf2xla/` in Graphcore's TensorFlow.
"""

from __future__ import annotations

import enum
import functools
import pathlib
import re
from typing import Mapping, NamedTuple

from ipu_optim.device import rewrites

INVALID, UNIMPLEMENTED, FAILED_PRECONDITION = "InvalidArgumentError", "UnimplementedError", "FailedPreconditionError"
"""Classes in `tf.errors`. The first comes from TensorFlow, and so before the others, which come from the backend."""


class Objection(NamedTuple):
    error: str | None
    """The class in `tf.errors` that the SDK raises. None where the source leaves it open whether it does."""
    reason: str
    instead: str


class Kernel(NamedTuple):
    dtypes: Mapping[str, frozenset[str]]
    """By the name of an attribute."""
    constant_inputs: tuple[str, ...]


class Known(enum.IntEnum):
    """When a value is known. One that is computed from several is known as late as the latest of them."""

    FOLDED = 0
    """TensorFlow computes it on the host before it compiles, so its ops need no kernels."""
    COMPILING = 1
    ARGUMENT = 2
    """It is passed to the program, which is compiled again for each value if a shape depends on it."""
    VARIABLE = 3
    BOUNDED = 4
    """It comes from data, but has a constant upper bound."""
    RUNNING = 5


_DTYPES = {
    **{"b": "bool", "h": "float16", "f": "float32", "i": "int32", "l": "int64"},
    **{"c": "int8", "u": "uint8", "s": "string", "r": "resource", "v": "variant"},
}
_HOST = re.compile(r"Dataset|Iterator|^Optional|^Dummy|SeedGenerator|MemoryCache|^Placeholder")
"""Datasets run on the host. Outside XLA a branch keeps values for its gradient in optionals, and inside it does not."""

_TOLERATED = {
    "Slice": ("begin", "size"),
    "StridedSlice": ("begin", "end"),
    "StridedSliceGrad": ("begin", "end"),
}
_TOLERATED_ANYWHERE = ("alg", "element_shape", "padding_value")
"""These are registered as constants, but the kernels in `X/kernels/` also compile without their values."""
_AT_RUN_TIME = "data, a loop, a random op or an argument of an outlined function"
_TAKE_A_BOUND = {("Reshape", "shape"), ("Range", "limit"), ("Tile", "multiples")}

_BIT_GENERATORS = re.compile(r"Stateful(Standard|Truncated|Uniform)|Rng(ReadAnd)?Skip|StatelessRandomUniformFullInt")
"""They become `rng-bit-generator`, for which `visitors/visitor_base.h` has no lowering, or only serve such an op."""
_UNTESTED = ("Svd", "XlaSvd", "SelfAdjointEigV2", "XlaSelfAdjointEig", "MatrixInverse", "MatrixSolve", "Qr")
"""Graphcore turns off their tests in `disabled_manifest.txt`. `MatrixSolve` is compiled as a QR decomposition."""

DYNAMIC_SIZE = Objection(
    None,
    "The size of its result depends on data. XLA pads such a result, and an IPU compiles only some of what follows.",
    "Give a size that is a Python number, as in tf.slice(x, [start], [size]), or keep the shape and use a mask.",
)
UNBOUNDED_LOOP = Objection(
    INVALID,
    "The loop is differentiated, so an IPU must know how many turns' values to keep.",
    "Give tf.while_loop a constant maximum_iterations, or loop over a tf.range of constant length.",
)
GROWING_ARRAY = Objection(
    INVALID, "A TensorArray cannot grow on an IPU.", "Give it a constant size, and leave dynamic_size out."
)
STRIDE_WITH_DATA = Objection(
    INVALID,
    "A slice whose position comes from data can have no step other than 1.",
    "Slice twice, or use tf.gather with start + step * tf.range(size).",
)
RANDOM_BOUND = Objection(  # `ops/custom_ops/popops/random.cc`
    UNIMPLEMENTED,
    "The bounds of random integers must be constants.",
    "Scale random floats, as in tf.cast(tf.random.uniform(shape) * tf.cast(limit, tf.float32), tf.int32).",
)
SECOND_INFEED = Objection(  # `visitors/deferred_visitor.cc`, as is the next.
    FAILED_PRECONDITION,
    "The program reads a second infeed or iterator, and an IPU program has one.",
    "Join the datasets with tf.data.Dataset.zip.",
)
SECOND_READ = Objection(
    FAILED_PRECONDITION,
    "The infeed is read a second time in one block.",
    "Read it once in the body of a loop over tf.range, or batch the dataset.",
)
SECOND_BACKWARD_PASS = Objection(  # `tools/pipeline_util.cc`
    FAILED_PRECONDITION,
    "Gradients are taken through the stage a second time, and a pipeline has one backward stage for each.",
    "Add the losses up, and call tf.gradients once.",
)


@functools.lru_cache(maxsize=None)
def kernels() -> Mapping[str, Kernel | None]:
    """Return the ops of TensorFlow 2.6. Those without a kernel have None."""
    text = pathlib.Path(__file__).with_suffix(".txt").read_text()
    found: dict[str, Kernel | None] = {}
    for signature, names in re.findall(r"^([^#\s][^:]*):(.*(?:\n .*)*)", text, re.MULTILINE):
        dtypes = {
            key: frozenset(map(_DTYPES.__getitem__, codes)) for key, codes in re.findall(r"(\w+)=(\w+)", signature)
        }
        kernel = None if signature == "none" else Kernel(dtypes, tuple(re.findall(r"!(\w+)", signature)))
        found.update(dict.fromkeys(names.split(), kernel))
    return found


def op_objection(op: str) -> Objection | None:
    """Say what is wrong with an op of any dtype."""
    if _HOST.search(op):
        return None
    if op not in kernels():
        return Objection(
            None,
            "The SDK's TensorFlow 2.6 does not have this op.",
            "Run the program on TensorFlow 2.6 to check the ops that it has there.",
        )
    if kernels()[op] is None:
        return Objection(INVALID, "An IPU has no kernel for it.", rewrites.for_op(op))
    if _BIT_GENERATORS.match(op):
        return Objection(UNIMPLEMENTED, "An IPU cannot run XLA's generators of random bits.", rewrites.FOR_GENERATORS)
    if op in _UNTESTED:
        reason = "It has a kernel, but Graphcore does not test it on an IPU, where some decompositions crash."
        return Objection(None, reason, "Compute it outside the compiled program, or by an iteration of products.")
    return DYNAMIC_SIZE if op == "DynamicPartition" else None


def dtype_objection(op: str, attribute: str, dtype: str) -> Objection | None:
    """Say what is wrong with a value of a type attribute. One that TensorFlow 2.6 lacks may be any."""
    kernel = kernels().get(op)
    allowed = kernel.dtypes.get(attribute) if kernel else None
    if allowed is None or dtype in allowed:
        return None
    if dtype in ("bool", "float16", "float32", "int32", "int64"):
        return Objection(
            INVALID, f"Its kernel takes no {dtype} as {attribute}.", f"Cast to {' or '.join(sorted(allowed))}."
        )
    if dtype in ("int8", "uint8"):
        return Objection(INVALID, f"An IPU only feeds, reshapes and casts {dtype}.", rewrites.for_dtype(dtype))
    return Objection(INVALID, f"An IPU has no {dtype}.", rewrites.for_dtype(dtype))


def constant_inputs(op: str) -> tuple[str, ...]:
    """Name the inputs that fix a shape, an axis or a size."""
    kernel, tolerated = kernels().get(op), (*_TOLERATED.get(op, ()), *_TOLERATED_ANYWHERE)
    return tuple(name for name in kernel.constant_inputs if name not in tolerated) if kernel else ()


def input_objection(op: str, name: str, known: Known, *, in_pipeline: bool) -> Objection | None:
    """Say what is wrong with one of those inputs (`X/xla_op_kernel.cc`).

    `X/const_analysis.cc` finds the arguments whose values a program needs. It does not look into a pipeline.
    """
    if known <= Known.COMPILING or (known is Known.ARGUMENT and not in_pipeline):
        return None
    if known is Known.BOUNDED and (op, name) in _TAKE_A_BOUND:
        return DYNAMIC_SIZE
    source = {Known.ARGUMENT: "an argument of the program", Known.VARIABLE: "a variable"}.get(known)
    return Objection(
        None if known is (Known.ARGUMENT if in_pipeline else Known.VARIABLE) else INVALID,
        f"Its input {name!r} must be known at compile time, but comes from {source or _AT_RUN_TIME}.",
        "Use a Python number or a tensor's shape. For a length that varies, use the longest, and tf.sequence_mask.",
    )
