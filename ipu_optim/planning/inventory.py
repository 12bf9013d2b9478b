"""Divides a traced micro-batch into parts, which are its stages or its Keras layers, and says what each holds."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass, field
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.cpu import hooks
from ipu_optim.cpu.hooks import Traced
from ipu_optim.planning import flops, optimizer_state

_ALIASES = ("Identity", "IdentityN", "Reshape", "Squeeze", "ExpandDims", "StopGradient", "Snapshot", "EnsureShape")
_SHAPE_ONLY = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")


class Layer(NamedTuple):
    position: int
    name: str
    ops: Sequence[tf.Operation]
    adds_loss: bool


class Weight(NamedTuple):
    variable: tf.Variable
    accumulator: tf.TensorSpec | None
    state: Sequence[optimizer_state.Piece]

    def held(self, offloaded: Mapping[str, int]) -> int:
        """Return its bytes on chip. `offloaded` has the kinds that leave, each with the size from which they do."""
        tensors = [("weights", self.variable), ("accumulators", self.accumulator), *(("state", x) for x in self.state)]
        return sum(size_of(x) for kind, x in tensors if size_of(x) < offloaded.get(kind, math.inf))


@dataclass
class Part:
    forward_flops: int = 0
    backward_flops: int = 0
    weights: list[Weight] = field(default_factory=list)
    """Those that no earlier part uses."""
    last_sharer: int = 0
    """The last part that uses one of them."""
    kept: dict[int, int] = field(default_factory=dict)
    """The bytes of each activation that its backward pass needs, by the tensor's id."""
    not_recomputed: int = 0
    """The bytes that wait even with recomputation, besides its inputs: random values and checkpoints."""
    incoming: int = 0
    """The bytes that earlier parts, or the infeed, hold for it or for a later one."""


def size_of(value: Any) -> int:
    """Return the bytes of a tensor, a variable or a spec. What has no static size counts as nothing."""
    is_sized = value is not None and value.dtype not in (tf.variant, tf.resource, tf.string)
    return (value.shape.num_elements() or 0) * value.dtype.size if is_sized else 0


class Inventory:
    def __init__(self, traced: Traced) -> None:
        self._graph, self._counter = tf.compat.v1.get_default_graph(), flops.Counter()
        self._staged = {op for stage in traced.stages for op in stage.ops}
        outputs = [*traced.stages[-1].outputs, *([traced.result.loss] if traced.result else [])]
        gradients = tf.nest.flatten([gradient for gradient, _ in traced.gradients], expand_composites=True)
        self._forward = flops.needed_for(outputs)
        self._backward = flops.needed_for(x for x in gradients if tf.is_tensor(x)) - self._forward - self._staged
        self._forward |= flops.needed_for(x for op in self._backward for x in op.inputs if x.op in self._staged)
        live = self._forward | self._backward
        self._flops = {op: self._counter.flops(op) for op in self._graph.get_operations() if op in live}
        self._varying = self._dependent_on(traced.stages[0].inputs)
        self._weights = self._weights_of(traced)

    @property
    def gaps(self) -> list[str]:
        """Say what the counts leave out."""
        in_loops = any(x.dtype == tf.variant and x.op in self._forward for op in self._backward for x in op.inputs)
        stash = ["The stash leaves out the activations that are kept inside loops and branches."] if in_loops else []
        return [*dict.fromkeys(self._counter.unknown), *stash]

    def parts(self, groups: Sequence[Iterable[tf.Operation]]) -> list[Part]:
        """Take each part's forward ops. Other ops of stages count for the first if they feed it, else for the last."""
        parts, last = [Part(last_sharer=number) for number in range(len(groups))], len(groups) - 1
        owner = {op: number for number, ops in enumerate(groups) for op in ops}
        leading = flops.needed_for(x for op in owner for x in op.inputs)
        by_name = {op.name: number for op, number in owner.items()}
        first_user: dict[tf.Operation, int] = {}
        last_use: dict[int, tuple[tf.Tensor, int]] = {}
        place = last
        for op in self._flops:
            if op in self._backward:
                source = hooks.differentiated_by(op)
                place = by_name.get(source, last) if source else place
                parts[place].backward_flops += self._flops[op]
                parts[place].kept.update((id(x), size_of(x)) for x in self._activations_used_by(op))
                continue
            number = owner.get(op, 0 if op in leading else last)
            parts[number].forward_flops += self._flops[op]
            if _is_random(op) or hooks.is_checkpoint(op):
                parts[number].not_recomputed += sum(map(size_of, op.outputs))
            for handle in (x.op for x in op.inputs if x.op in self._weights):
                first = first_user[handle] = min(first_user.get(handle, number), number)
                parts[first].last_sharer = max(parts[first].last_sharer, number)
            for tensor in self._activations_used_by(op) if op.type not in _ALIASES else ():
                last_use[id(tensor)] = tensor, max(number, last_use.get(id(tensor), (tensor, 0))[1])
        for handle, number in first_user.items():
            parts[number].weights.append(self._weights[handle])
        for tensor, number in last_use.values():
            for part in parts[
                owner.get(tensor.op, -1 if tensor.op in leading else self._unowned(tensor, last)) + 1 : number + 1
            ]:
                part.incoming += size_of(tensor)
        return parts

    def _unowned(self, tensor: tf.Tensor, last: int) -> int:
        """A target comes from the infeed, while the loss's own values stay in the last part."""
        return last if tensor.op in self._staged else -1

    def _activations_used_by(self, op: tf.Operation) -> list[tf.Tensor]:
        used = [_original(x) for x in op.inputs if x.op in self._forward and op.type not in _SHAPE_ONLY]
        return [tensor for tensor in used if tensor.op in self._varying]

    def _dependent_on(self, inputs: Sequence[tf.Tensor]) -> set[tf.Operation]:
        """Return the ops whose results differ between micro-batches."""
        found = {_original(x).op for x in inputs}
        for op in self._graph.get_operations():
            follows = op.type not in _SHAPE_ONLY and any(_original(x).op in found for x in op.inputs)
            if _is_random(op) or (follows and not hooks.is_from_seed(op)):
                found.add(op)
        return found

    def _weights_of(self, traced: Traced) -> dict[tf.Operation, Weight]:
        used = {x.op for op in self._forward & self._staged for x in op.inputs}
        read = [(v, handle.op) for v, handle in _compat.variables_read_by(self._graph) if handle.op in used]
        read = [(variable, handle) for variable, handle in read if not hooks.is_bookkeeping(variable)]
        trained = {id(_compat.unwrap(variable).handle) for _, variable in traced.gradients}
        state = collections.defaultdict(list, optimizer_state.by_weight(traced))

        def accumulator(variable: tf.Variable) -> tf.TensorSpec | None:
            dtype = id(variable.handle) in trained and hooks.accumulator_dtype(variable, traced.plan.accumulator_dtype)
            return tf.TensorSpec(variable.shape, dtype) if dtype else None

        return {handle: Weight(v, accumulator(v), state[id(v.handle)]) for v, handle in read}


def _is_random(op: tf.Operation) -> bool:
    return op.type.startswith(("Random", "StatelessRandom", "TruncatedNormal")) and not hooks.is_from_seed(op)


def _original(tensor: tf.Tensor) -> tf.Tensor:
    """Look through the ops that copy nothing."""
    while tensor.op.type in _ALIASES:
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor
