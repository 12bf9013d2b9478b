"""The main job on real data."""

import re
import runpy

import pytest

import ipu_optim
from tests.shared import ROOT, python

EXAMPLE = ROOT / "examples" / "digits.py"


@pytest.mark.representatives(1)
@pytest.mark.parametrize(("optimizer", "rate"), [("sgd", 1.0), ("sgdm", 0.1), ("adam", 0.01), ("adaml", 0.003)])
def test_each_optimizer_learns(optimizer, rate):
    function = ipu_optim.from_config(EXAMPLE.with_suffix(".yaml"), optimizer=optimizer, learning_rate=rate)
    assert runpy.run_path(str(EXAMPLE))["train"](function) >= 0.95


@pytest.mark.processes
def test_the_demo_reports_backend_and_accuracy(tmp_path):
    output = python(EXAMPLE, cwd=tmp_path).stdout
    assert "backend: cpu" in output
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", output)[1]) >= 95


@pytest.mark.processes
def test_the_pipelined_keras_model_learns(tmp_path):
    output = python(EXAMPLE.with_name("pipelined_keras.py"), cwd=tmp_path)
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", output.stdout)[1]) >= 95
    assert "IpuWarning" not in output.stderr
