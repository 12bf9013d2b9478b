"""The compiler's rules on what may be read where, checked on the graph of one micro-batch.

Only the rule that Graphcore documents is a refusal. The others follow from its compiler's source, but
passes that run earlier could simplify a program out of them, so they are warnings.
"""

from __future__ import annotations

import warnings
from typing import Any, Callable, Iterable, Sequence

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import markers
from ipu_optim.cpu._engine.stages import ALL_DEVICES, Stage
from ipu_optim.errors import IpuWarning

_ON_HOST = "_ipu_optim_on_host"
_MAY_BE_ASSIGNED = "_ipu_optim_may_be_assigned"


def allow_assignments(variables: Iterable[tf.Variable]) -> None:
    """Do not warn of assignments that the user cannot avoid, such as those to Keras's metrics."""
    for variable in variables:
        vars(variable)[_MAY_BE_ASSIGNED] = True


def put_on_host(variables: Iterable[tf.Variable]) -> None:
    """Let any stage read and write these, as it may a host embedding."""
    for variable in variables:
        vars(variable).update({_MAY_BE_ASSIGNED: True, _ON_HOST: True})


def is_bookkeeping(variable: tf.Variable) -> bool:
    """Whether this is one of those, or Keras 3's random state."""
    return _MAY_BE_ASSIGNED in vars(variable) or "seed_generator" in variable.name


class Dataflow:
    def __init__(self, stages: Sequence[Stage]) -> None:
        self._graph = tf.compat.v1.get_default_graph()
        self._variables = {handle.op: variable for variable, handle in _compat.variables_read_by(self._graph)}
        self._stage_of = {op: stage for stage in stages for op in stage.ops if op not in self._variables}
        self._is_refused = False
        self._users: dict[tf.Operation, dict[int, int]] = {}
        """For each variable's handle, the stages that use it, and their IPUs."""
        for op, stage in self._stage_of.items():
            for tensor in op.inputs if op.type != "VariableShape" else ():
                if tensor.op in self._variables:
                    self._users.setdefault(tensor.op, {})[stage.number] = stage.ipu

    def check_variables(self) -> None:
        for handle, users in self._users.items():
            if len(set(users.values()) - {ALL_DEVICES}) > 1 and _ON_HOST not in vars(self._variables[handle]):
                places = " and ".join(f"stage {number} on IPU {ipu}" for number, ipu in users.items())
                message = (
                    f"{self._variables[handle].name} is used by {places}, but a variable lives on one IPU. "
                    "Put those stages on the same IPU with device_mapping."
                )
                markers.declare(refusal=["UnimplementedError", message])
                self._is_refused = True
        written = {
            self._variables[op.inputs[0].op].name
            for op in self._graph.get_operations()
            if op.type.startswith(("Assign", "ResourceScatter"))
            and op.inputs[0].op in self._variables
            and not is_bookkeeping(self._variables[op.inputs[0].op])
        }
        if written:
            _warn(
                f"A stage or compute_gradients assigns to {', '.join(sorted(written))}. On an IPU the result is "
                "undefined, since stages overlap in time. Assign only in apply_gradients."
            )

    def check_gradients(self, grads_and_vars: Sequence[tuple[Any, Any]]) -> None:
        """Warn where one value is applied to the gradients of several IPUs after they were computed."""
        ipus_of = {id(self._variables[handle]): set(users.values()) for handle, users in self._users.items()}
        reach: dict[tf.Operation, set[int]] = {}
        for gradient, variable in grads_and_vars:
            if gradient is not None:
                for source in self._sources([getattr(gradient, "values", gradient)], _is_backward):
                    reach.setdefault(source, set()).update(ipus_of.get(id(variable), set()) - {ALL_DEVICES})
        for source, ipus in reach.items():
            if len(ipus) > 1 and not self._is_refused:
                _warn(
                    f"compute_gradients applies {self._name(source)} to gradients on IPUs {sorted(ipus)}. An IPU is "
                    "likely to refuse that, as a value reaches only one of them. Do it in apply_gradients."
                )
                return

    def check_loss(self, loss: tf.Tensor) -> None:
        """Warn of a loss that no weight affects. Its gradients are zeros, so no optimizer would object."""
        seen, waiting = set(), [loss]
        while waiting:
            tensor = waiting.pop()
            if tensor.op in self._variables and self._variables[tensor.op].trainable:
                return
            if tensor.ref() not in seen:
                seen.add(tensor.ref())
                inputs = list(tensor.op.inputs)
                waiting += [inputs[tensor.value_index]] if tensor.op.type == "IdentityN" else inputs
        _warn(
            "The loss depends on no trainable variable, so nothing will train. If the last stage returns several "
            "values, check which is taken as the loss: a factory is told by its outputs option."
        )

    def check_update_inputs(self, tensors: Iterable[tf.Tensor], loss: tf.Tensor) -> None:
        """Warn about arithmetic that belongs neither to a stage nor to the weight update."""
        for tensor in tensors:
            sources = self._sources([tensor])
            if not sources or any(op not in self._variables or op in self._users for op in sources):
                continue
            op = tensor.op
            while op.type == "Identity":
                op = op.inputs[0].op
            if op.type != "ReadVariableOp" and not sources & self._sources([loss]):
                _warn(
                    f"optimizer_function computes {tensor.name} from {', '.join(sorted(map(self._name, sources)))}, "
                    "which no stage uses. An IPU is likely to refuse that. Compute it in apply_gradients."
                )

    def _sources(self, tensors: Sequence[tf.Tensor], stop: Callable[[tf.Operation], bool] | None = None) -> set[Any]:
        """Return the variables, and the ops of stages, from which these tensors are computed."""
        found, seen, waiting = set(), set(), [tensor.op for tensor in tensors]
        while waiting:
            op = waiting.pop()
            if op not in seen and op.type != "Const":
                seen.add(op)
                if op in self._variables or op in self._stage_of or (stop and stop(op)):
                    found.add(op)
                else:
                    waiting += [tensor.op for tensor in op.inputs]
        return found

    def _name(self, op: tf.Operation) -> str:
        return str(self._variables[op].name if op in self._variables else op.name)


def _is_backward(op: tf.Operation) -> bool:
    return any(scope.startswith("gradient") for scope in op.name.split("/")[:-1])


def _warn(message: str) -> None:
    warnings.warn(message, IpuWarning, stacklevel=3)
