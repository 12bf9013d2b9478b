"""The modules in which Graphcore's Keras defines its public classes."""

from ipu_optim.cpu.keras.extensions import pipeline_stage_assignment
from ipu_optim.cpu.keras.extensions.pipeline_stage_assignment import (
    FunctionalLayerPipelineStageAssignment,
    FunctionalNestedModelPipelineStageAssignment,
    ModelLayerPipelineStageAssignment,
    NestedModelPipelineStageAssignment,
    PipelineStage,
    SequentialLayerPipelineStageAssignment,
    SequentialNestedModelPipelineStageAssignment,
)
