"""The trainer on the stand-in for Graphcore's SDK, which has only the SDK's names and refuses host ops."""

import pytest

from tests.sdk import stand_in
from tests.training.tasks import assert_close, log, numpy_adam, run


@pytest.mark.representatives(1)
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_run_trains_validates_and_resumes(tmp_path, replicas):
    trainer = {"validation_interval": 2, "newbob": {"threshold": -10.0}}
    with stand_in.in_use():
        for steps in 4, 6:
            result = run(tmp_path, steps, {"shuffle": "no"}, trainer, replicas=replicas, loss_scale="dynamic")
    assert_close(result.weights, numpy_adam([0.01] * 4 + [0.005] * 2, 8 * replicas)[0])
    assert [entry["step"] for entry in log(tmp_path, "validation")] == [2, 4, 6]
