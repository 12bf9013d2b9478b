"""What users stored with a release opens whole, and goes on to the numbers that the release gave."""

import json
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from tests.keras_optimizer.networks import IS_KERAS_3
from tests.released import programs

FIXTURES = Path(__file__).parent / "format-1"

pytestmark = pytest.mark.filterwarnings("error::ipu_optim.ConfigWarning", "ignore:Weights such as b join")


def check(program, stored, scratch):
    expected = json.loads((stored.parent / "expected.json").read_text())[stored.name]
    assert_allclose(programs.gone_on(program, stored, scratch), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("written_in", ["sdk-like", "current"])
@pytest.mark.parametrize("name", programs.PORTABLE)
def test_pickles_and_checkpoints(name, written_in, tmp_path, scratch_registry, monkeypatch):
    monkeypatch.delitem(sys.modules, "tests.released.users_optimizer", raising=False)  # The pickle must import it.
    check(programs.PORTABLE[name], FIXTURES / written_in / name, tmp_path)


@pytest.mark.parametrize("name", programs.OWN)
def test_keras_models_and_studies(name, tmp_path):
    if name == "study":
        pytest.importorskip("optuna")
    check(programs.OWN[name], FIXTURES / ("current" if IS_KERAS_3 else "sdk-like") / name, tmp_path)
