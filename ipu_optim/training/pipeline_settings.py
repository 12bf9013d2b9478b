"""The section `trainer.pipeline` of a config, which changes how a task's stages are run."""

from __future__ import annotations

import dataclasses
from typing import Any, Optional, Tuple

import msgspec
from typing_extensions import Annotated, Literal

from ipu_optim import schema
from ipu_optim.backend import api
from ipu_optim.schema import Steps, option
from ipu_optim.training.task import Task

_Proportion = Annotated[float, msgspec.Meta(gt=0, le=1)]


@dataclasses.dataclass(frozen=True)
class PipelineSettings(schema.Settings):
    """None leaves a setting to the task, or else to the SDK. Most have the names of arguments of `pipeline()`."""

    schedule: Optional[Literal["grouped", "interleaved", "sequential"]] = option(None, "The pipeline's schedule.")
    device_mapping: Optional[Tuple[Steps, ...]] = option(None, "The IPU of each stage.")
    recompute: Optional[bool] = option(None, "Compute activations again in the backward pass, to save memory.")
    available_memory_proportion: Optional[_Proportion] = option(
        None, "The share of a tile that a matrix product or a convolution may use for temporary values."
    )
    offload_weight_update_variables: Optional[bool] = option(None, "Keep the optimizer's state in streaming memory.")
    offload_weights: Optional[bool] = option(None, "The same for the weights.")
    offload_activations: Optional[bool] = option(None, "The same for stashed activations.")
    offload_gradient_accumulation_buffers: Optional[bool] = option(None, "The same for the accumulators.")
    replicated_optimizer_state_sharding: Optional[bool] = option(None, "Split the optimizer's state over the replicas.")

    def applied_to(self, task: Task) -> Task:
        arguments = self.to_config()
        for key in "schedule", "recompute", "available_memory_proportion":
            arguments.pop(key, None)
        if self.schedule:
            arguments["pipeline_schedule"] = api().pipelining_ops.PipelineSchedule[self.schedule.capitalize()]
        if self.device_mapping is not None and len(self.device_mapping) != len(task.stages):
            problem = f"the task has {len(task.stages)} stages. Give an IPU for each."
            schema.refuse("trainer.pipeline.device_mapping", list(self.device_mapping), problem)

        def configure(config: Any) -> None:
            if task.configure:
                task.configure(config)
            if self.recompute is not None:
                config.allow_recompute = self.recompute
            for kind in (config.matmuls, config.convolutions) if self.available_memory_proportion else ():
                proportion = {"availableMemoryProportion": str(self.available_memory_proportion)}
                kind.poplar_options = {**kind.poplar_options, **proportion}

        return dataclasses.replace(task, pipeline_options={**task.pipeline_options, **arguments}, configure=configure)


def parse(key: str, value: Any) -> PipelineSettings | None:
    return None if value is None else schema.parse_record(PipelineSettings, key, value)
