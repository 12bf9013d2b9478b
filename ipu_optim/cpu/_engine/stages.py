"""Traces a pipeline's stages into one graph, and remembers which op belongs to which."""

from __future__ import annotations

import re
from typing import Any, Callable, Iterator, Mapping, NamedTuple, NoReturn, Sequence

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import arguments, notes, system

ALL_DEVICES = -1
MICRO_BATCH, WEIGHT_UPDATE = "ipu_micro_batch", "ipu_weight_update"
"""The names of a pipeline's two functions hold these."""

_STAGE_NUMBERS = "_ipu_optim_stage_numbers"
_GRADIENT = re.compile(r"(?:gradients[^/]*/)+(.*?)_grad(_\d+)?/")


class Stage(NamedTuple):
    number: int
    ipu: int
    """`ALL_DEVICES` for a stage that spans several."""
    ops: Sequence[tf.Operation]
    inputs: Sequence[tf.Tensor]
    outputs: Sequence[tf.Tensor]


def refuse_capture(tensor: tf.Tensor) -> NoReturn:
    raise ValueError(
        f"The pipeline uses the tensor {tensor.name} without receiving it. Only variables can be captured: pass "
        "it in `inputs` or through the infeed queue, and on from stage to stage."
    )


def trace(
    functions: Sequence[Any], devices: Sequence[Any], values: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[Any, list[Stage]]:
    """Call each stage once with the results of the one before. Return the last results, and the stages."""
    graph, stages = tf.compat.v1.get_default_graph(), []
    outputs: Any = values
    for number, (function, device) in enumerate(zip(functions, devices)):
        values = [_pass_on(value, number) for value in arguments.as_list(outputs)]
        keywords = tf.nest.map_structure(tf.identity, dict(keywords)) if number == 0 else {}
        _compat.forget_name_scopes(graph)  # The SDK gives each stage a graph, which shows in variables' names.
        start = len(graph.get_operations())
        outputs = (
            _concurrent(function, device, values, keywords)
            if isinstance(function, list)
            else function(*values, **keywords)
        )
        if isinstance(outputs, tf.Operation) or outputs is None:
            outputs = []
        outputs = tf.nest.pack_sequence_as(outputs, _tied(tf.nest.flatten(outputs)))
        ops = graph.get_operations()[start:]
        received, returned = ([x for x in tf.nest.flatten(xs) if x is not None] for xs in ([values, keywords], outputs))
        _check_inputs(ops, received)
        stages.append(Stage(number, device if isinstance(device, int) else ALL_DEVICES, ops, received, returned))
    setattr(graph, _STAGE_NUMBERS, {op.name: stage.number for stage in stages for op in stage.ops})
    return outputs, stages


def differentiated_by(op: tf.Operation) -> str | None:
    """Return the name of the op whose gradient this one helps to compute. `tf.gradients` names it after that."""
    match = _GRADIENT.search(op.name)
    return match and match[1]


def differentiated_again(graph: tf.Graph) -> Iterator[tf.Operation]:
    """Yield an op for each stage of a micro-batch through which the optimizer function takes gradients twice."""
    number_of = _numbers(graph)
    passes: dict[int, dict[str, tf.Operation]] = {}
    for op in graph.get_operations():
        match = _GRADIENT.search(op.name)
        if match and match[1] in number_of and op.name not in number_of:
            passes.setdefault(number_of[match[1]], {}).setdefault(op.name[: match.start(1)], op)
    return (list(firsts.values())[1] for firsts in passes.values() if len(firsts) > 1)


def places(graph: tf.Graph) -> dict[str, str]:
    """Say which part of the pipeline each op of a micro-batch is in, by its name."""
    number_of, found, place = _numbers(graph), {}, "the optimizer function"
    for op in graph.get_operations():
        source = differentiated_by(op)
        if source:  # It also holds for the sums that follow, whose names tell nothing.
            place = f"stage {number_of[source]}, backward" if source in number_of else "the optimizer function"
        found[op.name] = f"stage {number_of[op.name]}" if op.name in number_of else place
    return found


def note_places() -> None:
    """Write its place on each op of the micro-batch that is being traced."""
    graph = tf.compat.v1.get_default_graph()
    for op, place in zip(graph.get_operations(), places(graph).values()):
        notes.put_on_op(op, notes.PLACE, place)


def _numbers(graph: tf.Graph) -> dict[str, int]:
    return getattr(graph, _STAGE_NUMBERS, {})


def _tied(outputs: Sequence[Any]) -> list[Any]:
    """Make a stage's outputs those of one op, as they are in the SDK.

    That is differentiated as a whole, so a variable that only reaches an output beside the loss gets a zero
    gradient and not None. Constants stay apart, so that later stages still know their values.
    """
    tensors = [x if x is None else tf.convert_to_tensor(x) for x in outputs]
    tied = [i for i, x in enumerate(tensors) if x is not None and x.dtype.is_floating and not _is_constant(x)]
    for index, tensor in zip(tied, tf.identity_n([tensors[i] for i in tied]) if len(tied) > 1 else ()):
        tensors[index] = tensor
    return [x if x is None else tf.identity(x) for x in tensors]


def _is_constant(tensor: tf.Tensor) -> bool:
    return tf.get_static_value(tensor) is not None


def _pass_on(value: Any, number: int) -> Any:
    if number == 0:  # An infeed's element may be nested.
        return value
    if value is None or isinstance(value, dict):
        raise TypeError(f"Stage {number - 1} returned a {type(value).__name__}. Stages pass on tensors, by position.")
    return tf.convert_to_tensor(value)


def _concurrent(
    functions: Sequence[Callable[..., Any]], devices: Any, values: Sequence[Any], keywords: Mapping[str, Any]
) -> list[Any]:
    if not isinstance(devices, list) or len(devices) != len(functions):
        raise ValueError("A stage that is a list of functions needs a list of as many IPUs in device_mapping.")
    return arguments.flattened([function(*values, **keywords) for function in functions])


def _check_inputs(ops: Sequence[tf.Operation], received: Sequence[tf.Tensor]) -> None:
    """Refuse a stage that takes a tensor from an earlier one behind the pipeline's back."""
    inside, allowed = set(ops), set(map(id, received))
    captured = set(map(id, _compat.placeholders(tf.compat.v1.get_default_graph())))  # These are checked apart.
    allowed.add(id(getattr(tf.compat.v1.get_default_graph(), system.MICRO_BATCH_INDEX)))
    for op in ops:
        for tensor in op.inputs:
            foreign = tensor.op not in inside and id(tensor) not in allowed and id(tensor) not in captured
            if foreign and tensor.op.type != "Const" and tensor.dtype != tf.resource:
                refuse_capture(tensor)
