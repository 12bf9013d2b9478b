"""Ops that are right for one replica as they stand, and that the passes for several replicas recognise by name.

They live in the graph, not in Python, so that they are still there when a cached function is called again.
"""

from __future__ import annotations

import json
import re
from typing import Any, Iterable

import tensorflow as tf

SUM, INDEX, COUNT, FACTS = "sum", "replica_index", "replica_count", "facts"
ARGUMENT, PARAMETER = "argument", "parameter"
ASSUMED_EQUAL, SAME_SEED = "assumed_equal", "ipu_optim.same_seed"
OUTFEED, INDEX_NAME = "ipu_optim.outfeed", f"ipu_optim.{INDEX}"
PROCESS_SUM = "ipu_optim.process_sum"
WEIGHT_UPDATE = "ipu_optim.weight_update"
OWN_CHECK = "ipu_optim_own_check"
"""The name of an assertion that the fallback adds, and that a program for an IPU does not have."""
CHECKPOINT = "ipu_optim_recomputation_checkpoint"
FROM_SEED = "ipu_optim_from_seed"
"""Name scopes: of values that are always stashed, and of those that an IPU makes again from a seed."""

_MEAN = "ipu_optim_mean/"
_NAME = re.compile(r"(?:.*/)?ipu_optim\.([a-z_]*[a-z])(?:\.(\d+))?(?:_\d+)?")


def kind(node: Any) -> str | None:
    match = _NAME.fullmatch(node.name) if node.op in ("Const", "Identity") else None
    return match[1] if match else None


def is_outfeed(node: Any) -> bool:
    return bool(node.op == "QueueEnqueueV2" and OUTFEED in node.name)


def is_process_sum(node: Any) -> bool:
    """Whether this is a Python function that adds a tensor up over processes, as a collective op does."""
    return bool(node.op == "PyFunc" and PROCESS_SUM in node.name)


def is_weight_update(node: Any) -> bool:
    """Whether this is the branch in which an accumulating optimizer applies its gradients."""
    return bool(node.op == "If" and WEIGHT_UPDATE in node.name)


def group_size(node: Any) -> int:
    """Return how many replicas a sum spans, where 0 means all."""
    match = _NAME.fullmatch(node.name)
    return int(match[2] or 0) if match else 0


def replica_sum(x: tf.Tensor, size: int | None, *, mean: bool = False) -> tf.Tensor:
    """A `mean` must be of float32. It is divided only where there are replicas."""
    if size:
        declare(group_size=size)
    return tf.identity(x, name=f"{_MEAN if mean else ''}ipu_optim.{SUM}.{size or 0}")


def is_mean(node: Any) -> bool:
    """Whether a sum is to be divided by the replicas that it spans."""
    return _MEAN in node.name


def assumed_equal(x: tf.Tensor) -> tf.Tensor:
    return tf.identity(x, name=f"ipu_optim.{ASSUMED_EQUAL}")


def argument(x: Any) -> tf.Tensor:
    """Mark a value that the SDK passes to the compiled program, and so does not take for a constant."""
    return tf.identity(tf.convert_to_tensor(x), name=f"ipu_optim.{ARGUMENT}")


def parameter(x: tf.Tensor) -> tf.Tensor:
    """Mark an argument of an outlined function, whose code serves every call and so cannot depend on its value."""
    return tf.identity(x, name=f"ipu_optim.{PARAMETER}")


def lone_cast(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Cast a value inside one of the device's fused ops, where the compiler cannot merge it with a cast next to it."""
    if x.dtype == dtype or tf.float16 not in (x.dtype, dtype):
        return tf.cast(x, dtype)
    return tf.identity(tf.cast(tf.identity(x), dtype))


def replica_index() -> tf.Tensor:
    return _opaque(tf.constant(0, name=INDEX_NAME))


def replica_count() -> tf.Tensor:
    return _opaque(tf.constant(1, name=f"ipu_optim.{COUNT}"))


def _opaque(constant: tf.Tensor) -> tf.Tensor:
    """Hide a value from `tf.get_static_value`, which would build one replica's value into the graph."""
    return tf.raw_ops.Snapshot(input=constant)


def declare(**facts: Any) -> None:
    """Leave facts about the program for `verdict` to read."""
    tf.constant(json.dumps(facts), name=f"ipu_optim.{FACTS}")


def facts_in(nodes: Iterable[Any]) -> dict[str, list[Any]]:
    facts: dict[str, list[Any]] = {}
    for node in nodes:
        if kind(node) == FACTS:
            for key, value in json.loads(node.attr["value"].tensor.string_val[0]).items():
                facts.setdefault(key, []).append(value)
    return facts
