"""Gives each replica variables of its own. The first replica has the real ones, which the host sees."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Collection, Mapping, Sequence

import tensorflow as tf

from ipu_optim.cpu._engine import functions, system

_MOST_STACKED = 2**12


def hidden_variable(spec: tf.TensorSpec) -> tf.Tensor:
    """Return the handle of a variable that has no value yet, and that no checkpoint sees."""
    return tf.raw_ops.VarHandleOp(dtype=spec.dtype, shape=spec.shape, shared_name=system.unique_name("hidden"))


def is_hidden_variable(node: Any) -> bool:
    return bool(node.op == "VarHandleOp" and node.attr["shared_name"].s.startswith(b"ipu_optim_hidden"))


def read(handle: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    return tf.ensure_shape(tf.raw_ops.ReadVariableOp(resource=handle, dtype=spec.dtype), spec.shape)


def assign(handle: tf.Tensor, value: tf.Tensor) -> tf.Operation:
    return tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def is_stackable(spec: tf.TensorSpec | None) -> bool:
    """Each read of a stacked variable copies a row, so it must be small."""
    return bool(spec and spec.shape.is_fully_defined() and 0 < spec.shape.num_elements() <= _MOST_STACKED)


def call_with_stacks(
    call: Callable[[list[tf.Tensor]], list[tf.Tensor]],
    arguments: Sequence[tf.Tensor],
    stacked: Mapping[int, tf.TensorSpec],
    replicas: int,
) -> list[tf.Tensor]:
    """Call a function that takes, at these positions, variables with a row for each replica.

    The rows last from run to run, until the host assigns to the variable, which stands for the first row.
    """

    def stack_of(handle: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
        shape, value = [replicas, *spec.shape], read(handle, spec)
        rows = hidden_variable(tf.TensorSpec(shape, spec.dtype))
        _unless_same(value, rows, lambda: _first_row(rows, spec), lambda: [assign(rows, tf.broadcast_to(value, shape))])
        return rows

    given = [stack_of(each, stacked[place]) if place in stacked else each for place, each in enumerate(arguments)]
    outputs = call(given)
    for place, spec in stacked.items():
        assign(arguments[place], _first_row(given[place], spec))
    return outputs


def _first_row(rows: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    return tf.raw_ops.ResourceGather(resource=rows, indices=0, dtype=spec.dtype)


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
            value = read(argument, spec)
            _unless_same(value, last_seen, partial(read, last_seen, spec), partial(_broadcast, value, copies))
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


def _broadcast(value: tf.Tensor, copies: Sequence[tf.Tensor]) -> list[tf.Operation]:
    return [assign(copy, value) for copy in copies]


def _unless_same(
    value: tf.Tensor, keeper: tf.Tensor, read_last: Callable[[], tf.Tensor], renew: Callable[[], list[tf.Operation]]
) -> None:
    """Run `renew`, unless the variable `keeper` shows that the last run has left this value."""

    def same() -> tf.Tensor:
        last = read_last()
        both_nan = tf.not_equal(last, last) & tf.not_equal(value, value)
        return tf.reduce_all(tf.equal(last, value) | both_nan)

    unchanged = tf.cond(tf.raw_ops.VarIsInitializedOp(resource=keeper), same, lambda: tf.constant(False))
    tf.cond(unchanged, lambda: tf.constant(True), lambda: functions.after(renew()))
