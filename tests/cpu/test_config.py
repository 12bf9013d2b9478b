"""`IPUConfig` and the options for Poplar."""

import copy

import pytest
import tensorflow as tf

from ipu_optim import ipu
from tests.cpu.programs import pipelining, refused

config = ipu.config


def configured(settings):
    result = config.IPUConfig()
    result.from_dict(settings)
    result.configure_ipu_system()


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"auto_select_ipu": 2}, ValueError, "Did you mean 'auto_select_ipus'?"),
        ({"auto_select_ipus": "2"}, TypeError, "an int or a list"),
        ({"auto_select_ipus": [2, 0]}, ValueError, "at least one IPU"),
        ({"auto_select_ipus": 2, "select_ipus": [1]}, ValueError, "Keep one"),
        ({"allow_recompute": 1}, TypeError, "must be a bool"),
        ({"matmuls.poplar_options": {"availableMemoryProportion": 0.2}}, TypeError, "strings to strings"),
        ({"matmuls.poplar_options": {"availableMemoryProportion": "20%"}}, ValueError, "a share"),
        ({"convolutions.poplar_options": {"partialsType": "float16"}}, ValueError, "'half' or 'float'"),
        ({"io_tiles.place_ops_on_io_tiles": True}, ValueError, "num_io_tiles"),
        ({"device_connection.type": 2}, ValueError, "NEVER: also set device_connection.version"),
        ({"norms.experimental.distributed_batch_norm_replica_group_size": 2}, NotImplementedError, "per replica"),
        ({"experimental.multi_replica_distribution.process_count": 2}, NotImplementedError, "PopDist"),
    ],
)
def test_bad_settings(settings, error, message):
    with refused(error, message):
        configured(settings)


def test_a_misspelt_attribute_or_a_category_cannot_be_set():
    with refused(ValueError, "'floating_point_behaviour.nano'. Did you mean 'nanoo'?"):
        config.IPUConfig().floating_point_behaviour.nano = True
    with refused(TypeError, "is a category"):
        config.IPUConfig().matmuls = {}


def test_stage_options_are_checked():
    with refused(TypeError, "matmul_options"):
        pipelining.PipelineStageOptions(matmul_options={"availableMemoryProportion": 0.2})


def test_copies_and_json_keep_the_settings():
    original, restored = config.IPUConfig(), config.IPUConfig()
    original.scheduling.algorithm = config.SchedulingAlgorithm.POST_ORDER
    original.matmuls.poplar_options["partialsType"] = "half"
    assert restored.matmuls.poplar_options == {}
    restored.from_json(original.to_json())
    assert restored.scheduling.algorithm is config.SchedulingAlgorithm.POST_ORDER
    assert restored.to_dict() == original.to_dict() == copy.deepcopy(original).to_dict()


def test_a_device_has_one_ipu_unless_told():
    configured({})
    assert ipu.utils.get_num_of_ipus_in_device("/device:IPU:0") == 1
    configured({"auto_select_ipus": [2, 4]})
    assert ipu.utils.get_num_of_ipus_in_device("/device:IPU:1") == 4


def test_another_configuration_needs_a_reset():
    first, second = ipu.config.IPUConfig(), ipu.config.IPUConfig()
    second.auto_select_ipus = 2
    first.configure_ipu_system()
    ipu.config.configure_ipu_system(first, reset_configuration=False)
    with pytest.raises(tf.errors.FailedPreconditionError, match="already configured"):
        ipu.config.configure_ipu_system(second, reset_configuration=False)
