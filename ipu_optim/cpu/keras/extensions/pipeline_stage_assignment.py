"""Saying which stage of a pipeline runs which call of a layer."""

from __future__ import annotations

import numbers
import warnings
from typing import Any, Sequence

import tensorflow as tf

from ipu_optim.cpu._engine import system
from ipu_optim.cpu.keras._model import marks
from ipu_optim.errors import IpuWarning


class PipelineStage:
    """A scope that gives its stage to the layers that are made or called in it. A call's own stage wins."""

    def __init__(self, stage: int) -> None:
        self._number = stage

    def __enter__(self) -> PipelineStage:
        strategy = tf.distribute.get_strategy()
        if not isinstance(self._number, numbers.Integral) or self._number < 0:
            raise ValueError(f"The pipeline stage is {self._number!r}: count stages from 0.")
        if not hasattr(strategy, system.STRATEGY_ORDINAL):
            raise RuntimeError("PipelineStage only works in the scope of an IPUStrategy. Enter strategy.scope() first.")
        if marks.current.stage is not None:
            raise RuntimeError(f"Pipeline stages cannot be nested. Leave stage {marks.current.stage} first.")
        if not marks.extends_models():
            message = "PipelineStage does nothing in graph mode, or with enable_keras_extensions=False."
            warnings.warn(message, IpuWarning, stacklevel=2)
        marks.current.stage = int(self._number)
        marks.current.scopes += 1
        return self

    def __exit__(self, *_: object) -> None:
        marks.current.stage = None


class _OfLayer:
    is_nested_model = False

    def __init__(self, layer: Any, pipeline_stage: int | None) -> None:
        self.layer, self.pipeline_stage = layer, pipeline_stage

    def __repr__(self) -> str:
        return f"<{self.layer.name} in stage {self.pipeline_stage}>"


class _OfModel:
    is_nested_model = True

    def __init__(self, nested_model: Any, pipeline_stage_assignments: Sequence[Any]) -> None:
        self.nested_model, self._assignments = nested_model, pipeline_stage_assignments

    @property
    def pipeline_stage_assignments(self) -> list[Any]:
        return list(self._assignments)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "pipeline_stage":
            message = f"{self.nested_model.name} is a model. Set the stage of each of its pipeline_stage_assignments."
            warnings.warn(message, IpuWarning, stacklevel=2)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<{self.nested_model.name}: {self.pipeline_stage_assignments}>"


class ModelLayerPipelineStageAssignment(_OfLayer):
    """The stage of one call of a layer in a subclassed model. `node_index` tells the layer's calls apart."""

    def __init__(self, layer: Any, node_index: int, pipeline_stage: int | None = None) -> None:
        super().__init__(layer, pipeline_stage)
        self.node_index = node_index

    @property
    def inbound_layers(self) -> list[Any]:
        """The layers whose outputs this call takes."""
        return _inbound_layers(self.layer, self.node_index)


class FunctionalLayerPipelineStageAssignment(ModelLayerPipelineStageAssignment):
    """The stage of one call of a layer in a functional model."""


class SequentialLayerPipelineStageAssignment(_OfLayer):
    """The stage of a layer in a Sequential model."""

    def __init__(self, layer: Any, pipeline_stage: int | None = None) -> None:
        super().__init__(layer, pipeline_stage)


class NestedModelPipelineStageAssignment(_OfModel):
    """The stages of one call of a model inside a subclassed model."""

    def __init__(self, nested_model: Any, node_index: int, pipeline_stage_assignments: Sequence[Any]) -> None:
        super().__init__(nested_model, pipeline_stage_assignments)
        self.node_index = node_index

    @property
    def inbound_layers(self) -> list[Any]:
        """The layers whose outputs this call takes."""
        return _inbound_layers(self.nested_model, self.node_index)


class FunctionalNestedModelPipelineStageAssignment(NestedModelPipelineStageAssignment):
    """The stages of one call of a model inside a functional model."""


class SequentialNestedModelPipelineStageAssignment(_OfModel):
    """The stages of a model inside a Sequential model."""


def _inbound_layers(layer: Any, node_index: int) -> list[Any]:
    from ipu_optim.cpu._compat import keras_graphs  # It imports Keras.

    return keras_graphs.inbound_layers(layer, node_index)
