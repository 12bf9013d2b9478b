"""`ipu-optim plan`"""

import gc
import json
import sys

import pytest
from click.testing import CliRunner

from ipu_optim.cli import main
from tests.shared import python
from tests.training import tasks

PROGRAM = """
import sys
from tests.planning.programs import three_layers
print("noise", sys.argv[1:])
three_layers("float16", offload_weight_update_variables=False, reduction_method="running_mean")()
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setenv("IPU_OPTIM_BACKEND", "cpu")
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", sys.path[:])

    monkeypatch.setattr(gc, "set_threshold", lambda _: None)

    def run(*options, program=PROGRAM):
        (tmp_path / "program.py").write_text(program)
        return CliRunner().invoke(main, ["plan", *map(str, options), str(tmp_path / "program.py")])

    return run


@pytest.mark.processes
def test_json_is_all_that_is_on_standard_output(tmp_path):
    program = "import tensorflow as tf; tf.enable_resource_variables()" + PROGRAM.replace(
        "offload", "mode='graph', offload"
    )
    (tmp_path / "program.py").write_text(program)
    done = python("-m", "ipu_optim", "plan", "--tf1", "--json", tmp_path / "program.py", "--json", "x")
    assert "noise ['--json', 'x']" in done.stderr
    expected = {"ipu": 1, "parameters": 2048, "forward_flops": 16384, "stash_depth": 2}
    expected.update(weight_bytes=4096, accumulator_bytes=4096, state_bytes=2048 * 12)  # m, v and a copy.
    assert json.loads(done.stdout)["stages"][1].items() >= expected.items()


def test_the_table_and_the_picture(command, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")  # No cell may wrap in a terminal of the usual width.
    result = command("--loss-scale", "--ipu-memory", 0.02, "--plot", tmp_path / "plan.png")
    assert result.exit_code == 0, result.output
    text = " ".join(result.output.split())
    for part in ("2.05k", "16.4 kFLOP", "cannot fit", "utilisation at most", "for these weights only", "ceiling 2^"):
        assert part in text
    assert "fits" not in text
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "program", "parts"),
    [
        ((), "pass", ["ended without a pipeline"]),
        ((), "import sys; sys.exit()", ["ended without a pipeline"]),
        ((), "open('no such file')", ["FileNotFoundError", "failed before it reached a pipeline"]),
        ((), "import sys; sys.exit('needs data')", ["needs data", "failed before it reached a pipeline"]),
        (("--plot", "plan.txt"), "1 / 0", ["give a .png"]),
        (("--micro-batches", 2), "1 / 0", ["only acts with --loss-scale"]),
    ],
)
def test_errors(command, options, program, parts):
    result = command(*options, program=program)
    assert result.exit_code and all(part in result.output for part in parts), result.output


def test_a_config_is_planned_as_its_task_with_its_pipeline_settings(command, tmp_path):
    pipeline = {"schedule": "sequential", "device_mapping": [0, 0], "offload_weight_update_variables": False}
    path = str(tasks.write(tasks.config(trainer={"pipeline": pipeline}), tmp_path))
    result = CliRunner().invoke(main, ["plan", "--json", path])
    stages = json.loads(result.stdout[result.stdout.index("{") :])["stages"]
    assert [(stage["ipu"], stage["parameters"]) for stage in stages] == [(0, 12), (0, 4)]
    assert [each.name for each in tmp_path.iterdir()] == ["config.json"]
    assert "ipu-optim train" in CliRunner().invoke(main, ["run", path]).output
    tasks.write(tasks.config(trainer={"pipeline": {"device_mapping": [0]}}), tmp_path)
    refused = CliRunner().invoke(main, ["plan", path]).output
    assert "the task has 2 stages" in refused and "Traceback" not in refused
