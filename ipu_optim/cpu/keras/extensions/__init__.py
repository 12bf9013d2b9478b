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

# Graphcore's modules for each kind of model hold that kind's assignments too.
functional_extensions = model_extensions = sequential_extensions = pipeline_stage_assignment
