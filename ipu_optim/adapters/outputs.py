"""Whether the output that is taken for the loss can be one."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from ipu_optim import _compat, schema

_CALLEES = {"PipelineStage": "to_apply", "PartitionedCall": "f", "StatefulPartitionedCall": "f"}


def check_loss(outputs: Sequence[Any], names: tuple[Any, ...]) -> None:
    """Refuse a loss that no weight affects, if the last stage returns another value that they do affect."""
    position = names.index("loss")
    if len(outputs) < 2 or _depends_on_a_variable(outputs[position]) is not False:
        return
    candidates = [number for number, each in enumerate(outputs) if _depends_on_a_variable(each)]
    if candidates:
        fix = ("learning_rate", "loss") if candidates[0] == 1 else (*[None] * candidates[0], "loss")
        problem = (
            f"the last stage's output at position {position} depends on no variable, so it is not the loss, and "
            f"nothing would train. Say what that stage returns, as in outputs={fix}."
        )
        schema.refuse("outputs", names, problem)


def _depends_on_a_variable(value: Any) -> bool | None:
    """Return None for anything but a traced floating-point tensor. In doubt, the answer is yes."""
    if not isinstance(value, tf.Tensor) or _compat.is_eager_tensor(value) or not value.dtype.is_floating:
        return None
    arguments: dict[Any, list[tf.Tensor]] = {}
    seen, waiting = set(), [value]
    while waiting:
        tensor = waiting.pop()
        if tensor.dtype == tf.resource or tensor.op.type.startswith("Variable"):
            return True
        if tensor.ref() not in seen and not tensor.op.type.startswith("IteratorGetNext"):  # Data has a resource too.
            seen.add(tensor.ref())
            waiting += arguments.get(tensor.ref()) or _sources(tensor, arguments)
    return False


def _sources(tensor: tf.Tensor, arguments: dict[Any, list[tf.Tensor]]) -> list[tf.Tensor]:
    """Return what a tensor is computed from. On entering a stage, note what each of its placeholders stands for."""
    op = tensor.op
    if op.type == "IdentityN":
        return [op.inputs[tensor.value_index]]
    attribute = _CALLEES.get(op.type, "")
    inside = (
        _compat.function_ops(op.graph, op.get_attr(attribute).name)
        if attribute and attribute in op.node_def.attr
        else []
    )
    body = inside[0].graph if inside else None
    if body is None or len(body.inputs) != len(op.inputs) or len(body.outputs) <= tensor.value_index:
        return list(op.inputs)
    for placeholder, argument in zip(body.inputs, op.inputs):
        if arguments.setdefault(placeholder.ref(), [argument])[0] is not argument:  # A second call of one function.
            return list(op.inputs)
    return [body.outputs[tensor.value_index]]
