"""tools/elementwise_cluster.cc, as far as scalars go.

To shard a weight's state, the compiler gathers the elementwise ops around it into a cluster. Scalar arithmetic on a
norm of those values joins that cluster, with all the scalar arithmetic that feeds it. Each result of a cluster that
is used outside is then gathered from the shards, and replicated_resource_update_elementwise_clustering.cc has no
case for a scalar there.
"""

import collections
from typing import NamedTuple

from ._functions import called_by, live_ops

_NO_ARITHMETIC = ("Identity", "IdentityN", "Reshape")
_NOT_CLUSTERED = ("Placeholder", "IpuCrossReplicaSum", "IpuCrossReplicaMean", "If", "StatelessIf")


class Value(NamedTuple):
    """Once calls are inlined and constants folded."""

    origin: object
    is_constant: bool = False
    is_scalar_arithmetic: bool = False
    from_state: bool = False
    """A tensor that is computed from a variable, or a scalar that is computed from a norm of such a tensor."""


def has_scalar_output(update):
    users, absorbed = collections.Counter(), []

    def result(op, operands, origin):
        is_tensor = any(x.shape.rank for x in op.outputs)
        if op.type == "ReadVariableOp":
            return Value(origin, from_state=is_tensor)
        if op.type in _NOT_CLUSTERED or all(x.is_constant for x in operands):
            return Value(origin, is_constant=op.type not in _NOT_CLUSTERED)
        users.update({x.origin for x in operands})
        from_state = any(x.from_state for x in operands)
        if from_state and op.outputs and not is_tensor:
            absorbed.extend(x.origin for x in operands if x.is_scalar_arithmetic and not x.from_state)
        return Value(origin, is_scalar_arithmetic=not is_tensor, from_state=from_state)

    def visit(graph, arguments, path):
        values = {tensor.name: value for tensor, value in zip(graph.inputs, arguments)}
        for op in live_ops(graph):
            operands = [values[x.name] for x in op.inputs]
            if op.type.endswith("PartitionedCall"):
                outputs = visit(called_by(op)[0], operands, (*path, op.name))
            elif op.type in _NO_ARITHMETIC:
                outputs = operands
            else:
                outputs = [result(op, operands, (*path, op.name))] * len(op.outputs)
            for tensor, value in zip(op.outputs, outputs):
                values.setdefault(tensor.name, value)
        return [values[tensor.name] for tensor in graph.outputs]

    visit(update, [], ())
    return any(users[origin] > 1 for origin in absorbed)
