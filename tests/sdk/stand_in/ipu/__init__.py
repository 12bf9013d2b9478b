"""A stand-in for Graphcore's `tensorflow.python.ipu`, written for these tests from the SDK's documented rules.

It shares nothing with the CPU fallback, and is built as the SDK is. Tracing leaves ops in the graph that have no
kernel on the host (`_ops`), with each stage, the pipeline and the weight update in a function of its own. The first
run checks what the compiler checks (`_rules`). An interpreter then plays the device and its replicas (`_device`).
"""

from . import (
    config,
    cross_replica_ops,
    internal_ops,
    ipu_compiler,
    ipu_infeed_queue,
    ipu_outfeed_queue,
    ipu_strategy,
    loops,
    optimizers,
    pipelining_ops,
    scopes,
    utils,
)
from ._functions import outlined_function

__all__ = [
    "config",
    "cross_replica_ops",
    "internal_ops",
    "ipu_compiler",
    "ipu_infeed_queue",
    "ipu_outfeed_queue",
    "ipu_strategy",
    "loops",
    "optimizers",
    "outlined_function",
    "pipelining_ops",
    "scopes",
    "utils",
]
