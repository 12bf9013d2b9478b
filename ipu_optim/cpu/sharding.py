"""Which IPU of a replica an op is on. On the fallback that changes no number."""

from __future__ import annotations

from typing import Any, Iterable

import tensorflow as tf

from ipu_optim.cpu._engine import notes, stages


def get_sharding(op: tf.Operation) -> list[int] | None:
    """Return the IPUs that `ipu_shard` chose for an op, or for the op whose gradient it computes."""
    forward = stages.differentiated_by(op)
    for each in (*filter(None, [_find(op.graph, forward) if forward else None]), op):
        shard = notes.get(each.node_def, notes.SHARD)
        if shard is not None:
            return list(shard)
    return None


def has_attr(o: tf.Operation, attr_name: str) -> bool:
    return get_sharding(o) is not None if attr_name == "_XlaSharding" else attr_name in o.node_def.attr


def dependencies(roots: Iterable[Any]) -> set[tf.Operation]:
    """Return the ops of these ops or tensors, and all that they need."""
    found, waiting = set(), [getattr(root, "op", root) for root in roots]
    while waiting:
        op = waiting.pop()
        if op not in found:
            found.add(op)
            waiting += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return found


def get_shard_from_colocation(op: tf.Operation) -> list[int] | None:
    """Return the IPUs of an op that this one is colocated with, or else of an input. The SDK serializes them."""
    beside = [_find(op.graph, group.decode()[len("loc:@") :]) for group in op.colocation_groups()]
    neighbours = [*filter(None, beside), *(tensor.op for tensor in op.inputs)]
    return next(filter(None, map(get_sharding, neighbours)), None)


def propagate_sharding(g: tf.Graph) -> None:
    """Give each colocated op that has no shard that of its neighbours."""
    waiting, count = [op for op in g.get_operations() if has_attr(op, "_class")], None
    while len(waiting) != count:
        count = len(waiting)
        for op in waiting:
            shard = get_sharding(op) or get_shard_from_colocation(op)
            if shard:
                notes.put_on_op(op, notes.SHARD, shard)
        waiting = [op for op in waiting if get_sharding(op) is None]


def enable_sharded_gradient_tape() -> None:
    """The SDK calls this as it is imported. Here a gradient needs no placing, so there is nothing to turn on."""


def _find(graph: tf.Graph, name: str) -> tf.Operation | None:
    try:
        return graph.get_operation_by_name(name)
    except (KeyError, ValueError):
        return None
