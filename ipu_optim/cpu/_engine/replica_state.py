"""Gives each replica variables of its own. The first replica has the real ones, which the host sees."""

from __future__ import annotations

from typing import Any, Callable, Collection, Sequence

import tensorflow as tf

from ipu_optim.cpu._engine import functions, system


def hidden_variable(spec: tf.TensorSpec) -> tf.Tensor:
    """Return the handle of a variable that has no value yet, and that no checkpoint sees."""
    return tf.raw_ops.VarHandleOp(dtype=spec.dtype, shape=spec.shape, shared_name=system.unique_name("hidden"))


def is_hidden_variable(node: Any) -> bool:
    return bool(node.op == "VarHandleOp" and node.attr["shared_name"].s.startswith(b"ipu_optim_hidden"))


def read(handle: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    return tf.ensure_shape(tf.raw_ops.ReadVariableOp(resource=handle, dtype=spec.dtype), spec.shape)


def assign(handle: tf.Tensor, value: tf.Tensor) -> tf.Operation:
    return tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def call_with_copies(
    call: Callable[[list[tf.Tensor]], list[tf.Tensor]],
    arguments: Sequence[tf.Tensor],
    specs: Sequence[tf.TensorSpec | None],
    replicas: int,
    drifting: Collection[Any],
) -> list[tf.Tensor]:
    """Call a function of all replicas' arguments.

    `specs` describes the arguments that are variables. Those whose position is in `drifting` may end a run with
    a value per replica, so their copies last from run to run, until the host assigns to the variable.
    """
    columns, afterwards, disposable = [], [], []
    for position, (argument, spec) in enumerate(zip(arguments, specs)):
        if spec is None:
            columns.append([argument] * replicas)
            continue
        copies = [hidden_variable(spec) for _ in range(1, replicas)]
        columns.append([argument, *copies])
        if position in drifting:
            last_seen = hidden_variable(spec)
            _broadcast_if_changed(read(argument, spec), copies, last_seen)
            afterwards.append((last_seen, argument, spec))
        else:
            _broadcast(read(argument, spec), copies)
            disposable += copies
    outputs = call([handle for row in zip(*columns) for handle in row])
    for last_seen, argument, spec in afterwards:
        assign(last_seen, read(argument, spec))
    for copy in disposable:
        tf.raw_ops.DestroyResourceOp(resource=copy)
    return outputs


def _broadcast(value: tf.Tensor, copies: Sequence[tf.Tensor]) -> tf.Tensor:
    return functions.after([assign(copy, value) for copy in copies])


def _broadcast_if_changed(value: tf.Tensor, copies: Sequence[tf.Tensor], last_seen: tf.Tensor) -> None:
    def same() -> tf.Tensor:
        last = read(last_seen, functions.spec_of(value))
        both_nan = tf.not_equal(last, last) & tf.not_equal(value, value)
        return tf.reduce_all(tf.equal(last, value) | both_nan)

    unchanged = tf.cond(tf.raw_ops.VarIsInitializedOp(resource=last_seen), same, lambda: tf.constant(False))
    tf.cond(unchanged, lambda: tf.constant(True), lambda: _broadcast(value, copies))
