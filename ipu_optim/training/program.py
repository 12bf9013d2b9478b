"""The two programs of a run, training and validation, on whichever backend is in use."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim.backend import api, backend
from ipu_optim.device import pipelines, replication
from ipu_optim.factory import OptimizerFunction
from ipu_optim.targets.overflow import expose_overflow
from ipu_optim.training.task import Task

_ALSO_FOR_INFERENCE = ("device_mapping", "forward_propagation_stages_poplar_options", "offload_weights")
_SUM_BUFFER_BYTES = 8 * 2**20
"""The compiler gathers an IPU's sums over replicas until they reach this size, and exchanges them as one.

At its default of 0 it gathers none. The results are live together, so this stays near 1% of an IPU's memory.
"""


def ipu_config(task: Task, replicas: int) -> Any:
    """Return a config that selects the IPUs which the stages need, once for each replica."""
    config = api().config.IPUConfig()
    config.auto_select_ipus = replicas * replication.ipus_per_replica(int(max(_mapping(task))))
    config.optimizations.maximum_cross_replica_sum_buffer_size = _SUM_BUFFER_BYTES
    if task.configure:
        task.configure(config)
    return config


def configure(config: Any, seed: int, *, skips: bool) -> None:
    if skips:
        expose_overflow(config)
    config.configure_ipu_system()
    api().utils.reset_ipu_seed(seed)


def default_accumulation_count(task: Task, config: Any) -> int:
    """Return 1 for the Sequential schedule, and otherwise two per stage, or the next count that the device allows."""
    schedule = getattr(task.pipeline_options.get("pipeline_schedule"), "name", "Grouped")
    pipeline = pipelines.Pipeline(schedule, _mapping(task), training=True, io_tiles=config.io_tiles.num_io_tiles > 0)
    return pipeline.nearest_count(1 if schedule == "Sequential" else 2 * len(task.stages))


def _mapping(task: Task) -> Sequence[int]:
    return task.pipeline_options.get("device_mapping") or range(len(task.stages))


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
