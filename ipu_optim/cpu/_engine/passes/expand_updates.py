"""Takes apart the ops that compute inside a float16 variable, where the other passes could not reach their results."""

from __future__ import annotations

import functools
from typing import Any, Callable

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import functions, notes, replica_state
from ipu_optim.cpu._engine.passes import editing, op_kinds
from ipu_optim.cpu._engine.passes.library import Library


def common_updates(library: Library) -> Library:
    """Spell out the stock optimizers' updates, for speed. Those that hold a lock stay as they are."""

    def is_common(node: Any) -> bool:
        return node.op in _FORMULAS and node.op.startswith("ResourceApply") and not _flag(node, "use_locking")

    return _unfuse(library, is_common)


def all_updates(library: Library) -> Library:
    def computes(node: Any) -> bool:
        return functions.is_write(node) and not node.op.endswith(("AssignVariableOp", "Update", "Assign", "Min", "Max"))

    return _unfuse(library, computes)


def _unfuse(library: Library, is_chosen: Callable[[Any], bool]) -> Library:
    def concerns(node: Any) -> bool:
        return is_chosen(node) and op_kinds.has_half(node)

    def replace(editor: editing.Editor) -> None:
        for node in filter(concerns, editor.nodes):
            dtypes = [dtype for _, dtype in op_kinds.inputs(node)]
            update = functools.partial(_update, node)
            function = editor.use(Library.traced(update, [tf.TensorSpec(None, dtype) for dtype in dtypes]))
            notes.put(node, notes.ORIGIN, notes.origin(node))
            for attr in _compat.op_def(node.op).attr:
                if attr.name in node.attr:
                    del node.attr[attr.name]
            node.op = "StatefulPartitionedCall"
            _compat.set_attributes(node, {"Tin": dtypes, "Tout": [], "f": function})

    return editing.rewrite(library, concerns, replace) if any(map(concerns, library.nodes())) else library


def _flag(node: Any, name: str, *, default: bool = False) -> bool:
    return bool(node.attr[name].b) if name in node.attr else default


def _read(handle: tf.Tensor, dtype: tf.DType = tf.float16) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


def _update(node: Any, *inputs: tf.Tensor) -> list[tf.Tensor]:
    with tf.name_scope("ipu_optim_update"):  # Inlining puts its ops into the node's scope, which may hold others.
        return (_by_formula if node.op in _FORMULAS else _on_float32_copies)(node, *inputs)


def _by_formula(node: Any, *inputs: tf.Tensor) -> list[tf.Tensor]:
    values = [_read(x) if x.dtype == tf.resource else x for x in inputs]
    for handle, value in zip(inputs, _FORMULAS[node.op](node, *values)):
        replica_state.assign(handle, value)
    return []


def _on_float32_copies(node: Any, *inputs: tf.Tensor) -> list[tf.Tensor]:
    """Run the op itself in float32, and round each variable once. That leaves the rows that it did not touch alone."""
    definition, copies, operands = _compat.op_def(node.op), [], []
    for value in inputs:
        if value.dtype == tf.resource:
            wide = replica_state.hidden_variable(tf.TensorSpec(None, tf.float32))
            replica_state.assign(wide, tf.cast(_read(value), tf.float32))
            copies.append((value, wide))
        operands.append(wide if value.dtype == tf.resource else _widened(value))
    flags = {
        attr.name: node.attr[attr.name].b for attr in definition.attr if attr.type == "bool" and attr.name in node.attr
    }
    getattr(tf.raw_ops, node.op)(**{a.name: x for a, x in zip(definition.input_arg, operands)}, **flags)
    for handle, wide in copies:
        replica_state.assign(handle, tf.cast(_read(wide, tf.float32), tf.float16))
        tf.raw_ops.DestroyResourceOp(resource=wide)
    return []


def _widened(value: tf.Tensor) -> tf.Tensor:
    return tf.cast(value, tf.float32) if value.dtype == tf.float16 else value


# An IPU's compiler takes these ops apart too, so a squared gradient underflows there before it is used. Each formula
# takes the node and its operands, and returns the variables' new values.


def _momentum(node: Any, weight: Any, total: Any, rate: Any, gradient: Any, momentum: Any) -> list[Any]:
    total = total * momentum + gradient
    return [weight - rate * (gradient + total * momentum if _flag(node, "use_nesterov") else total), total]


def _keras_momentum(node: Any, weight: Any, step: Any, rate: Any, gradient: Any, momentum: Any) -> list[Any]:
    step = step * momentum - gradient * rate
    return [weight + (step * momentum - gradient * rate if _flag(node, "use_nesterov") else step), step]


def _adam(node: Any, weight: Any, m: Any, v: Any, *others: Any) -> list[Any]:
    power1, power2, rate, beta1, beta2, epsilon, gradient = others
    m, v = m + (gradient - m) * (1 - beta1), v + (gradient * gradient - v) * (1 - beta2)
    direction = m * beta1 + gradient * (1 - beta1) if _flag(node, "use_nesterov") else m
    return [weight - direction * (rate * tf.sqrt(1 - power2) / (1 - power1)) / (tf.sqrt(v) + epsilon), m, v]


def _rmsprop(_: Any, weight: Any, square: Any, step: Any, *others: Any) -> list[Any]:
    rate, rho, momentum, epsilon, gradient = others
    square = square + (gradient * gradient - square) * (1 - rho)
    step = step * momentum + gradient * rate / tf.sqrt(square + epsilon)
    return [weight - step, square, step]


def _adagrad(node: Any, weight: Any, total: Any, rate: Any, *others: Any) -> list[Any]:
    *epsilon, gradient = others
    total = total + gradient * gradient if _flag(node, "update_slots", default=True) else total
    return [weight - gradient * rate / sum(epsilon, tf.sqrt(total)), total]


_FORMULAS: dict[str, Callable[..., list[Any]]] = {
    "AssignAddVariableOp": lambda _, variable, value: [variable + value],
    "AssignSubVariableOp": lambda _, variable, value: [variable - value],
    "ResourceApplyGradientDescent": lambda _, weight, rate, gradient: [weight - rate * gradient],
    "ResourceApplyMomentum": _momentum,
    "ResourceApplyKerasMomentum": _keras_momentum,
    "ResourceApplyAdam": _adam,
    "ResourceApplyRMSProp": _rmsprop,
    "ResourceApplyAdagrad": _adagrad,
    "ResourceApplyAdagradV2": _adagrad,
}
