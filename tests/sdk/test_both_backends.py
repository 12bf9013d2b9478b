"""Options of a pipeline on which the stand-in SDK and the fallback must agree."""

import numpy as np
import pytest

import ipu_optim
from ipu_optim import ConfigError
from tests.harness import train

GRADIENTS = np.random.RandomState(0).uniform(-1, 1, (12, 3))


@pytest.fixture(params=["stand-in", "fallback"], autouse=True)
def backend(request):
    if request.param == "stand-in":
        request.getfixturevalue("sdk")


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({"gradient_accumulation_count": 3, "loss_scale": 8}, GRADIENTS.mean(0)),
        ({}, GRADIENTS.mean(0)),
        ({"gradient_accumulation_count": 3, "reduction": "sum"}, GRADIENTS.sum(0) / 2),
    ],
)
def test_batch_serialization(mode, options, step):
    """One update takes 3 times 2 micro-batches on each of 2 replicas."""
    function = ipu_optim.sgd(1.0, **options)
    result = train(function, [GRADIENTS], mode, count=3, replicas=2, batch_serialization_iterations=2)
    assert len(result.history) == 1
    np.testing.assert_allclose(result.w, -step, atol=1e-6)


def sharded(shape, replicas, **options):
    function = ipu_optim.adafactor(0.1, min_dim_size_to_factor=2, **options)
    gradients = [np.ones((replicas, *shape))]
    return train(function, gradients, "function", replicas=replicas, replicated_optimizer_state_sharding=True).w


@pytest.mark.parametrize(
    ("options", "fix"), [({}, "factored=False"), ({"factored": False, "relative_step": True}, "schedule")]
)
def test_state_that_cannot_be_sharded_is_refused(options, fix):
    with pytest.raises(ConfigError, match=f"replicated_optimizer_state_sharding.*adafactor.*{fix}"):
        sharded((64, 2), 2, **options)


@pytest.mark.parametrize(
    ("shape", "replicas", "options"), [((64, 2), 1, {}), ((63, 2), 2, {}), ((64, 2), 2, {"factored": False})]
)
def test_adafactor_passes_where_no_such_slot_is_sharded(shape, replicas, options):
    """A slot needs 128 bytes on each replica. The first step is the rate times `min_parameter_scale`."""
    np.testing.assert_allclose(sharded(shape, replicas, **options), -1e-4, rtol=1e-4)
