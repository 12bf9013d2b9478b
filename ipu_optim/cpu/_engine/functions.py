"""Calling traced functions, and reading their definitions."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import tensorflow as tf

from ipu_optim.cpu import _compat

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
LOOPS = ("While", "StatelessWhile")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
INFEEDS = ("IteratorGetNext", "IteratorGetNextAsOptional")
QUEUES = ("QueueEnqueueV2", "QueueSizeV2", "QueueDequeueManyV2")
READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")


def spec_of(tensor: tf.Tensor) -> tf.TensorSpec:
    return tf.TensorSpec(tensor.shape, tensor.dtype)


def call(name: str, arguments: Sequence[Any], results: Sequence[Any]) -> tuple[list[tf.Tensor], tf.Operation]:
    """Call a function by name. `results` gives the dtypes and shapes of what it returns."""
    config = tf.compat.v1.ConfigProto()  # A call does not inherit that of the graph around it.
    if tf.config.optimizer.get_experimental_options().get("disable_meta_optimizer"):
        config.graph_options.rewrite_options.disable_meta_optimizer = True
    outputs = tf.raw_ops.StatefulPartitionedCall(
        args=list(arguments), Tout=[r.dtype for r in results], f=name, config_proto=config.SerializeToString()
    )
    if isinstance(outputs, tf.Operation):
        return [], outputs
    for output, result in zip(outputs, results):
        output.set_shape(result.shape)
    return list(outputs), outputs[0].op


def after(ops: Sequence[Any]) -> tf.Tensor:
    """Return a tensor that waits for these ops or tensors."""
    with tf.control_dependencies([tf.group([op for op in ops if op is not None])]):
        return tf.identity(True)


def callees(node: Any) -> Iterator[Any]:
    """Yield the references to functions in a control-flow node, which can be renamed in place."""
    return named_by(node) if node.op in CALLS + LOOPS + BRANCHES else iter(())


def named_by(node: Any) -> Iterator[Any]:
    """Yield the references to functions in a node of any kind."""
    for key in sorted(node.attr):
        attr = node.attr[key]
        yield from [attr.func] if attr.HasField("func") else attr.list.func


def library(graph: tf.Graph, name: str) -> dict[str, Any]:
    """Return the definitions of a function and of all that it runs."""
    found, waiting = {}, [name]
    while waiting:
        name = waiting.pop()
        if name not in found:
            found[name] = _compat.function_def(graph, name)
            waiting += [callee.name for node in found[name].node_def for callee in callees(node)]
    return found


def data_inputs(node: Any) -> list[str]:
    return [name for name in node.input if not name.startswith("^")]


def is_order_free(node: Any) -> bool:
    """Whether a node gives the same results while other iterations of its loop run. Feeds keep their order."""
    harmless = (*CALLS, *LOOPS, *BRANCHES, *INFEEDS, *QUEUES, *READS, "Assert")
    return node.op in harmless or not _compat.is_stateful(node.op)


def is_write(node: Any) -> bool:
    return bool(node.op.startswith(("Assign", "Resource")) and "Gather" not in node.op)


def is_random(node: Any) -> bool:
    return "seed2" in node.attr
