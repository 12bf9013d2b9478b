"""What the fallback writes on a node, as attributes that TensorFlow ignores, for a pass to read."""

from __future__ import annotations

import contextlib
import json
from typing import Any, Callable, ContextManager

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import markers

PLACE = "_ipu_optim_place"
"""The stage, or another part of a pipeline."""
STOCHASTIC = "_ipu_optim_stochastic"
"""What `scopes.stochastic_rounding` says."""
SHARD = "_ipu_optim_shard"
"""The IPUs that `scopes.ipu_shard` names."""
ALL_REDUCE = "_ipu_optim_all_reduce"
ORIGIN = "_ipu_optim_origin"
"""The name and the type of the op that the user wrote."""
SIZE = "_ipu_optim_size"
"""The elements of its float16 result, unless they are few."""
UNROUNDED = "_ipu_optim_unrounded"
"""The references to those of its float32 outputs that stand for float16 results."""
HELPER = "_ipu_optim_helper"
"""A pass has added it. Later passes leave it and its functions alone, and one run may serve all replicas."""
FROM_HOST = "_ipu_optim_from_host"
"""Which of the values from the host a placeholder stands for."""

_INHERITED = (PLACE, STOCHASTIC, ORIGIN, SIZE)


def get(node: Any, key: str) -> Any:
    return json.loads(node.attr[key].s) if key in node.attr else None


def put(node: Any, key: str, value: Any) -> None:
    node.attr[key].s = json.dumps(value).encode()


def put_on_op(op: tf.Operation, key: str, value: Any) -> None:
    _compat.set_text_attribute(op, key, json.dumps(value))


def scope(key: str, value: Any) -> ContextManager[None]:
    """Write a note on each op that is added to the default graph inside."""
    return _compat.text_attribute_scope(key, json.dumps(value))


def carried(key: str) -> Callable[[], ContextManager[None]]:
    """Return a function that enters the scope that is open here, if one is, in another graph."""
    text = _compat.scoped_text_attribute(key)
    return lambda: contextlib.nullcontext() if text is None else _compat.text_attribute_scope(key, text)


def inherit(node: Any, caller: Any) -> None:
    """Give a node what was said of the node that runs its function, unless it says otherwise itself."""
    for key in _INHERITED if caller is not None else ():
        if key in caller.attr and key not in node.attr:
            node.attr[key].CopyFrom(caller.attr[key])


def origin(node: Any) -> tuple[str, str]:
    name, op = get(node, ORIGIN) or (node.name, "CrossReplicaSum" if markers.kind(node) == markers.SUM else node.op)
    return name, op
