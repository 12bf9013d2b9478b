"""The two programs of a run, training and validation, on whichever backend is in use."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from ipu_optim.backend import api, backend, expose_overflow
from ipu_optim.factory import OptimizerFunction
from ipu_optim.training.task import Task

_ALSO_FOR_INFERENCE = ("device_mapping", "forward_propagation_stages_poplar_options", "offload_weights")


def configure(task: Task, replicas: int, skips: bool, seed: int) -> None:
    """Select the IPUs that the stages need, once for each replica."""
    mapping = task.pipeline_options.get("device_mapping") or range(len(task.stages))
    config = api().config.IPUConfig()
    config.auto_select_ipus = replicas << int(max(mapping)).bit_length()
    if task.configure:
        task.configure(config)
    if skips:
        expose_overflow(config)
    config.configure_ipu_system()
    api().utils.reset_ipu_seed(seed)


def default_accumulation_count(task: Task) -> int:
    """Return the smallest count that the task's schedule is sure to allow."""
    sequential = api().pipelining_ops.PipelineSchedule.Sequential
    return 1 if task.pipeline_options.get("pipeline_schedule") is sequential else 2 * len(task.stages)


def training_options(task: Task, function: OptimizerFunction, steps: int) -> dict[str, Any]:
    return {**task.pipeline_options, **function.pipeline_kwargs, "repeat_count": steps}


def validation_options(task: Task, micro_batches: int) -> dict[str, Any]:
    """The Sequential schedule is the one that takes any number of micro-batches."""
    return {
        **{key: value for key, value in task.pipeline_options.items() if key in _ALSO_FOR_INFERENCE},
        "pipeline_schedule": api().pipelining_ops.PipelineSchedule.Sequential,
        "gradient_accumulation_count": micro_batches,
    }


class Program:
    """A pipeline with its feeds. It is traced at once, so the optimizer's state exists before it first runs."""

    def __init__(self, strategy: Any, task: Task, stages: Any, dataset: tf.data.Dataset, **options: Any) -> None:
        self._names = task.outputs
        with strategy.scope():
            infeed = self._infeed = api().ipu_infeed_queue.IPUInfeedQueue(dataset)
            outfeed = self._outfeed = api().ipu_outfeed_queue.IPUOutfeedQueue()
            infeed.initializer  # noqa: B018  (reading it starts the feed)

        @tf.function(jit_compile=True, autograph=False)
        def pipeline() -> None:
            api().pipelining_ops.pipeline(stages, infeed_queue=infeed, outfeed_queue=outfeed, **options)

        def launch() -> None:
            with strategy.scope():
                strategy.run(pipeline)

        # The fallback runs a function of its own making, so only tracing the launch itself saves a second trace.
        with strategy.scope():
            (tf.function(launch, autograph=False) if backend() == "cpu" else pipeline).get_concrete_function()
        self._launch = launch

    def run(self) -> dict[str, np.ndarray]:
        """Run once. Returns each output for each micro-batch, in the order of the infeed."""
        self._launch()
        with tf.device("/device:CPU:0"):
            values = self._outfeed.dequeue(wait_for_completion=True)
        return {name: value.numpy().astype(np.float64).ravel() for name, value in zip(self._names, values)}

    def close(self) -> None:
        for feed in self._infeed, self._outfeed:
            feed.deleter  # noqa: B018  (reading it frees the feed)
