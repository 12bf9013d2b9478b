"""A model's list of stage assignments: made blank, from `PipelineStage` scopes, from the user, or from a config."""

from __future__ import annotations

import collections
import copy
import numbers
from typing import Any, Iterator, NamedTuple, Sequence

from ipu_optim._compat.keras import keras
from ipu_optim.cpu._compat import keras_graphs
from ipu_optim.cpu.keras._model import marks, tracing
from ipu_optim.cpu.keras._model.extension import extension_of, is_subclassed
from ipu_optim.cpu.keras.extensions import pipeline_stage_assignment as classes


class Kinds(NamedTuple):
    of_layer: Any
    of_model: Any


def kinds_for(model: Any) -> Kinds:
    if isinstance(model, keras.Sequential):
        return Kinds(
            classes.SequentialLayerPipelineStageAssignment, classes.SequentialNestedModelPipelineStageAssignment
        )
    if is_subclassed(model):
        return Kinds(classes.ModelLayerPipelineStageAssignment, classes.NestedModelPipelineStageAssignment)
    return Kinds(classes.FunctionalLayerPipelineStageAssignment, classes.FunctionalNestedModelPipelineStageAssignment)


def subject(assignment: Any) -> Any:
    return assignment.nested_model if assignment.is_nested_model else assignment.layer


def leaves(assignments: Sequence[Any]) -> Iterator[Any]:
    for each in assignments:
        yield from leaves(each.pipeline_stage_assignments) if each.is_nested_model else [each]


def copied(assignments: Sequence[Any]) -> list[Any]:
    """Editing what was set, or what was returned, changes no model."""
    copies = [copy.copy(each) for each in assignments]
    for each in copies:
        if each.is_nested_model:
            each._assignments = copied(each.pipeline_stage_assignments)
    return copies


def in_force(model: Any) -> list[Any]:
    """Return the assignments of a pipelined model, and an empty list for any other."""
    extension = extension_of(model)
    if extension.saved_stages:
        extension.assign(_restored(model, extension.saved_stages))
    return extension.assignments


def current(model: Any) -> list[Any]:
    """Return those in force, or else a list in which only nested models may have stages."""
    is_open = is_subclassed(model) and not extension_of(model).has_chosen_stages
    return copied(in_force(model)) or (from_scopes(model) if is_open else []) or _blank(model)


def _blank(model: Any) -> list[Any]:
    kinds = kinds_for(model)
    if isinstance(model, keras.Sequential):
        places = [(layer, ()) for layer in model.layers]
    else:
        places = [(call.layer, (call.node_index,)) for call in keras_graphs.calls_in(tracing.graph_of(model))]  # type: ignore[misc]
    return [
        kinds.of_model(layer, *index, current(layer)) if extension_of(layer) else kinds.of_layer(layer, *index)
        for layer, index in places
    ]


def from_scopes(model: Any) -> list[Any]:
    """Return the assignments that `PipelineStage` scopes have made in a functional or subclassed model, if any."""
    stages = [marks.stage_of(call.node, call.layer) for call in keras_graphs.calls_in(tracing.graph_of(model))]
    if all(stage is None for stage in stages):
        return []
    assignments = _blank(model)
    for assignment, stage in zip(assignments, stages):
        if not assignment.is_nested_model:
            assignment.pipeline_stage = stage
    return assignments


def from_user(model: Any, given: Any) -> list[Any]:
    """A Sequential model also takes a number for a layer."""
    if not isinstance(given, list):
        raise ValueError(f"pipeline_stage_assignment is a {type(given).__name__}: give a list.")
    if not isinstance(model, keras.Sequential) or len(given) != len(model.layers):
        return given
    numbered = classes.SequentialLayerPipelineStageAssignment
    return [
        numbered(x, int(each)) if isinstance(each, numbers.Integral) else each for x, each in zip(model.layers, given)
    ]


def to_config(model: Any, assignments: Sequence[Any]) -> list[Any]:
    """Return a stage for each layer of a Sequential model, and otherwise (layer's index, node index, stage).

    The stage of a nested model is such a list again.
    """
    stages = [
        to_config(each.nested_model, each.pipeline_stage_assignments)
        if each.is_nested_model
        else int(each.pipeline_stage)
        for each in assignments
    ]
    if isinstance(model, keras.Sequential) or not assignments:
        return stages
    index = _indices(model)
    return [[index[id(subject(each))], each.node_index, stage] for each, stage in zip(assignments, stages)]


def _indices(model: Any) -> dict[int, int]:
    return {id(layer): index for index, layer in enumerate(keras_graphs.layers_in(tracing.graph_of(model)))}


def _restored(model: Any, saved: Sequence[Any]) -> list[Any]:
    """Loading numbers the nodes anew, so a layer's calls are matched in their order."""
    assignments, stages = _blank(model), list(saved)
    if not isinstance(model, keras.Sequential):
        index, waiting = _indices(model), collections.defaultdict(list)
        for layer, _, stage in saved:
            waiting[layer].append(stage)
        queues = [waiting[index[id(subject(each))]] for each in assignments]
        stages = [queue.pop(0) for queue in queues if queue]
    if not len(assignments) == len(stages) == len(saved):
        raise ValueError(
            f"{model.name} was saved with stages for other layers than it has now. Call its "
            "reset_pipeline_stage_assignment(), and assign them again."
        )
    for assignment, stage in zip(assignments, stages):
        if assignment.is_nested_model:
            assignment._assignments = _restored(assignment.nested_model, stage)
        else:
            assignment.pipeline_stage = stage
    return assignments
