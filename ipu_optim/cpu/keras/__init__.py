"""`keras.ipu`: what Graphcore's fork of Keras adds to stock Keras. Importing this package imports no Keras."""

from __future__ import annotations

import importlib
from typing import Any

from ipu_optim.cpu.keras import extensions
from ipu_optim.cpu.keras._model.settings import ReplicatedMetricReductionMethod
from ipu_optim.cpu.keras.extensions.pipeline_stage_assignment import (
    FunctionalLayerPipelineStageAssignment,
    FunctionalNestedModelPipelineStageAssignment,
    ModelLayerPipelineStageAssignment,
    NestedModelPipelineStageAssignment,
    PipelineStage,
    SequentialLayerPipelineStageAssignment,
    SequentialNestedModelPipelineStageAssignment,
)

__ipu__built__ = "1"
"""Graphcore's addons look for this."""


def __getattr__(name: str) -> Any:
    if name in ("layers", "optimizers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"ipu_optim's CPU fallback has no keras.ipu.{name}. Check the spelling.")
