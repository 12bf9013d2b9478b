"""A model and the models inside it as one flat list of layer calls, each with its stage."""

from __future__ import annotations

import numbers
import warnings
from typing import Any, NamedTuple, Sequence

import tensorflow as tf

from ipu_optim._compat.keras import keras
from ipu_optim.cpu._compat import keras_graphs
from ipu_optim.cpu.keras._model import assignments as listing
from ipu_optim.cpu.keras._model import tracing
from ipu_optim.cpu.keras._model.extension import extension_of
from ipu_optim.errors import IpuWarning


class Value:
    """Stands for what a stage computes, or for an input."""

    def __init__(self, stage: int = 0, source: str = "the data") -> None:
        self.stage, self.source = stage, source
        self.last_use = stage


class Step(NamedTuple):
    layer: Any
    stage: int
    arguments: tuple[Any, dict[str, Any]]
    """Positional and named ones, with a `Value` for each tensor."""
    results: list[Value] | Value
    """One for each tensor, or one for whatever the layer returns."""


def values_in(structure: Any) -> list[Value]:
    return [each for each in tf.nest.flatten(structure) if isinstance(each, Value)]


class Layout:
    """Making one checks the assignments."""

    def __init__(self, model: Any, assignments: Sequence[Any]) -> None:
        self.steps: list[Step] = []
        self.models: list[Any] = []
        """The model and those inside it, whose own `call` never runs."""
        self._dropped: list[str] = []
        if isinstance(model, keras.Sequential):
            self.inputs: Any = Value()
        else:
            self.inputs = [Value() for _ in tracing.graph_of(model).inputs]
        self.outputs = self._add_model(model, assignments, self.inputs)
        self.stages = 1 + max((step.stage for step in self.steps), default=0)
        for value in values_in(self.outputs):
            value.last_use = self.stages - 1
        if isinstance(model, keras.Sequential) and not any(each.is_nested_model for each in assignments):
            _check_rising(self.steps)

    @property
    def drops_arguments(self) -> bool:
        return bool(self._dropped)

    def check_runs(self) -> None:
        empty = sorted(set(range(self.stages)) - {step.stage for step in self.steps})
        if empty:
            raise RuntimeError(f"No layer is in stage {empty[0]} of {self.stages}. Number the stages without a gap.")
        for message in self._dropped:
            warnings.warn(message, IpuWarning, stacklevel=2)

    def _add_model(self, model: Any, assignments: Sequence[Any], inputs: Any) -> Any:
        self.models += [] if model in self.models else [model]
        if isinstance(model, keras.Sequential):
            for assignment, layer in _paired(model, assignments, model.layers):
                inputs = self._add(assignment, layer, ((inputs,), {}), None)
            return inputs
        graph = tracing.graph_of(model)
        if isinstance(inputs, dict) and not isinstance(keras_graphs.input_structure(graph), dict):
            inputs = [inputs[each.name] for each in graph.inputs]
        known = dict(zip(map(id, graph.inputs), tf.nest.flatten(inputs)))
        calls = keras_graphs.calls_in(graph)
        for (assignment, layer), call in zip(_paired(model, assignments, [call.layer for call in calls]), calls):
            if assignment.node_index != call.node_index:
                raise ValueError(
                    f"The assignment of {layer.name} has node_index {assignment.node_index}, but that call has "
                    f"{call.node_index}. Edit the list that get_pipeline_stage_assignment() returns, in its order."
                )
            arguments = tf.nest.map_structure(
                lambda each: known[id(each)] if keras_graphs.is_symbolic(each) else each, (call.args, call.kwargs)
            )
            results = self._add(assignment, layer, arguments, len(call.outputs))
            known.update(zip(map(id, call.outputs), tf.nest.flatten(results)))
        return keras_graphs.packed_outputs(graph, [known[id(output)] for output in graph.outputs])

    def _add(self, assignment: Any, layer: Any, arguments: Any, count: int | None) -> Any:
        if assignment.is_nested_model:
            args, kwargs = arguments
            given = [*args, *(value for value in kwargs.values() if value is not None)]
            if len(given) > 1:
                self._dropped.append(
                    f"A pipeline calls the layers of {layer.name} one by one, so all arguments of that model but the "
                    "first are lost, such as training=False. Pass them to its layers, or wrap it in a layer."
                )
            return self._add_model(layer, assignment.pipeline_stage_assignments, given[0])
        stage = assignment.pipeline_stage
        if not isinstance(stage, numbers.Integral) or stage < 0:
            raise ValueError(
                f"{layer.name} is in stage {stage!r}. Once a model has stages, each call of a layer needs one, counted "
                "from 0: give it a PipelineStage scope, or set the pipeline_stage of its assignment."
            )
        for value in values_in(arguments):
            if value.stage > stage:
                raise ValueError(
                    f"{layer.name} in stage {stage} needs the output of {value.source} in stage {value.stage}. "
                    "Data only flow to later stages: move one of the two."
                )
            value.last_use = max(value.last_use, int(stage))
        made = [Value(int(stage), layer.name) for _ in range(count or 1)]
        self.steps.append(Step(layer, int(stage), arguments, made if count else made[0]))
        return self.steps[-1].results


def _paired(model: Any, assignments: Sequence[Any], layers: Sequence[Any]) -> list[tuple[Any, Any]]:
    fix = "Edit the list that get_pipeline_stage_assignment() returns, and set that."
    if len(assignments) != len(layers):
        raise ValueError(f"{model.name} makes {len(layers)} layer calls, but has {len(assignments)} assignments. {fix}")
    kinds = listing.kinds_for(model)
    for assignment, layer in zip(assignments, layers):
        kind = kinds.of_model if extension_of(layer) else kinds.of_layer
        if not isinstance(assignment, kind):
            raise ValueError(f"{layer.name} in {model.name} needs a {kind.__name__}, not {assignment!r}. {fix}")
        if listing.subject(assignment) is not layer:
            found = listing.subject(assignment).name
            raise ValueError(f"There is an assignment for {found} where {model.name} calls {layer.name}. {fix}")
    return list(zip(assignments, layers))


def _check_rising(steps: Sequence[Step]) -> None:
    allowed = [0]
    for step in steps:
        if step.stage not in allowed:
            raise ValueError(
                f"{step.layer.name} is in stage {step.stage}. The stages of a Sequential model start at 0 and rise by "
                f"at most 1: give it {' or '.join(map(str, allowed))}."
            )
        allowed = [step.stage, step.stage + 1]
