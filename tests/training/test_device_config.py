"""What the trainer puts into the IPU's config, and what it reads from there."""

import pytest

from ipu_optim import ipu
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
