"""FLOPs through calls, branches and loops. A loop's length is found by running its integer arithmetic."""

from __future__ import annotations

import operator
import re
from typing import Any, Callable, Iterable, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.cpu import hooks
from ipu_optim.planning import products

_LONGEST_LOOP = 100_000


def _same(*operands: Any) -> Any:
    return operands[0]


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Identity", "Cast", "Snapshot", "StopGradient"), _same),
    **dict.fromkeys(("Add", "AddV2"), operator.add),
    **{"Sub": operator.sub, "Mul": operator.mul, "FloorDiv": operator.floordiv, "Maximum": max, "Minimum": min},
    **{"Less": operator.lt, "LessEqual": operator.le, "Greater": operator.gt, "GreaterEqual": operator.ge},
    **{"Equal": operator.eq, "NotEqual": operator.ne, "LogicalAnd": operator.and_, "LogicalOr": operator.or_},
}


def needed_for(tensors: Iterable[tf.Tensor]) -> set[tf.Operation]:
    """Return the ops that these are computed from. A compiler drops the rest."""
    seen, waiting = {}, list(tensors)
    while waiting:
        tensor = waiting.pop()
        if id(tensor) not in seen:
            seen[id(tensor)], inputs = tensor.op, list(tensor.op.inputs)
            waiting += [inputs[tensor.value_index]] if tensor.op.type == "IdentityN" else inputs
    return set(seen.values())


class Counter:
    """Counts the ops of one graph, for one set of its arguments. `unknown` gathers the ops that it had to guess at."""

    def __init__(self, known: Iterable[tuple[tf.Tensor, Any]] = (), outer: Counter | None = None) -> None:
        self._values = {id(tensor): value for tensor, value in known}
        self._loops: dict[tf.Operation, tuple[int | None, list[Any]]] = {}
        self._lengths: dict[str, int] = outer._lengths if outer else {}
        self.unknown: list[str] = outer.unknown if outer else []

    def flops(self, op: tf.Operation) -> int:
        if op.type in hooks.CALLS:
            return self._of_graph(_callee(op, op.get_attr("f")), op.inputs)
        if op.type in hooks.BRANCHES:
            is_if = op.type.endswith("If")
            names = [op.get_attr("else_branch"), op.get_attr("then_branch")] if is_if else op.get_attr("branches")
            taken = self._value(op.inputs[0])
            possible = names if taken is None else names[int(taken) :][:1] or names[-1:]
            return max(self._of_graph(_callee(op, name), op.inputs[1:]) for name in possible)
        if op.type in hooks.LOOPS:
            once = self._of_graph(_callee(op, op.get_attr("body")), op.inputs, varying=True)
            count = self._length(op) if once else 0
            if count is None:
                self.unknown.append(f"The loop {op.name} has no fixed length, and is counted once.")
            return once * (1 if count is None else count)
        try:
            return products.flops(op)
        except products.UnknownShape:
            self.unknown.append(f"{op.name} has no static shape, and is not counted.")
            return 0

    def _of_graph(self, graph: Any, arguments: Sequence[tf.Tensor], varying: bool = False) -> int:
        """Of a loop's arguments, only those that its body hands back as they came are known inside."""
        fixed = [
            not varying or _source(y) is x for x, y in zip(graph.inputs, graph.outputs if varying else graph.inputs)
        ]
        known = [(x, self._value(given)) for x, given, keeps in zip(graph.inputs, arguments, fixed) if keeps]
        inner = Counter(known, self)
        return sum(map(inner.flops, filter(needed_for(graph.outputs).__contains__, graph.get_operations())))

    def _length(self, op: tf.Operation) -> int | None:
        """A gradient's loop is as long as the loop that its body is named after, which was counted before."""
        count, body = self._loop(op)[0], re.split("_grad_|_rewritten", op.get_attr("body").name)[0]
        if count is not None:
            self._lengths[body] = count
        return self._lengths.get(body)

    def _loop(self, op: tf.Operation) -> tuple[int | None, list[Any]]:
        """Return how often it runs, and its last values."""
        if op not in self._loops:
            test, body = (_callee(op, op.get_attr(name)) for name in ("cond", "body"))
            values = [self._value(x) for x in op.inputs]
            self._loops[op] = None, [None] * len(values)
            for count in range(_LONGEST_LOOP):
                goes_on = Counter(zip(test.inputs, values))._value(test.outputs[0])
                if not goes_on:
                    self._loops[op] = self._loops[op] if goes_on is None else (count, values)
                    break
                values = list(map(Counter(zip(body.inputs, values))._value, body.outputs))
        return self._loops[op]

    def _value(self, tensor: tf.Tensor) -> Any:
        """Return an integer or boolean scalar, if it does not depend on the data."""
        if id(tensor) not in self._values:
            is_scalar = tensor.shape.rank == 0 and (tensor.dtype.is_integer or tensor.dtype.is_bool)
            self._values[id(tensor)] = self._computed(tensor) if is_scalar else None
        return self._values[id(tensor)]

    def _computed(self, tensor: tf.Tensor) -> Any:
        op = tensor.op
        if op.type in hooks.LOOPS:
            return self._loop(op)[1][tensor.value_index]
        if op.type in _ARITHMETIC:
            operands = [self._value(x) for x in op.inputs]
            return None if None in operands else _ARITHMETIC[op.type](*operands)
        value = None if op.type == "Placeholder" else _compat.constant_value(tensor)
        return None if value is None else np.asarray(value).item()


def _callee(op: tf.Operation, reference: Any) -> Any:
    return _compat.function_graph(op.graph, reference.name)


def _source(tensor: tf.Tensor) -> tf.Tensor:
    return _source(tensor.op.inputs[0]) if tensor.op.type == "Identity" else tensor
