"""What the trainer puts into the IPU's config, and what it reads from there."""

import dataclasses

import pytest

from ipu_optim import ipu
from ipu_optim.training import pipeline_settings, program
from tests.training import tasks
from tests.training.tasks import log, run
from tests.training.test_loop import scalar_task


@pytest.mark.representatives(1)
@pytest.mark.parametrize(("own", "expected"), [(None, 8 * 2**20), (0, 0)])
def test_sums_over_replicas_are_combined_unless_the_task_says_otherwise(tmp_path, own, expected):
    configs = []

    def configure(config):
        configs.append(config)
        if own is not None:
            config.optimizations.maximum_cross_replica_sum_buffer_size = own

    run(tmp_path, 1, scalar_task(configure=configure), replicas=2)
    assert configs[-1].optimizations.maximum_cross_replica_sum_buffer_size == expected


def test_the_default_count_suits_io_tiles(tmp_path):
    def configure(config):
        config.io_tiles.num_io_tiles, config.io_tiles.place_ops_on_io_tiles = 32, True

    grouped = {"pipeline_schedule": ipu.pipelining_ops.PipelineSchedule.Grouped}
    run(tmp_path, 1, scalar_task(configure=configure, pipeline_options=grouped))
    assert log(tmp_path, "train")[0]["epoch"] == 6 / 8  # Two stages, forward and backward, and two more for I/O.


def test_the_config_overrides_the_tasks_pipeline():
    def configure(config):
        config.allow_recompute, config.matmuls.poplar_options = False, {"partialsType": "half"}

    given = {"schedule": "Interleaved", "recompute": True, "available_memory_proportion": 0.2, "offload_weights": False}
    task = dataclasses.replace(tasks.regression(), pipeline_options={"offload_weights": True, "name": "own"})
    task = pipeline_settings.parse("pipeline", given).applied_to(dataclasses.replace(task, configure=configure))
    schedule, config = ipu.pipelining_ops.PipelineSchedule.Interleaved, program.ipu_config(task, 1)
    assert task.pipeline_options == {"offload_weights": False, "name": "own", "pipeline_schedule": schedule}
    assert config.allow_recompute and config.convolutions.poplar_options == {"availableMemoryProportion": "0.2"}
    assert config.matmuls.poplar_options == {"partialsType": "half", "availableMemoryProportion": "0.2"}
