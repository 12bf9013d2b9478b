"""`explain`, `convert` and `list`."""

import json
import os
import re
import subprocess
import sys

import pytest
import tensorflow as tf
import yaml
from click.testing import CliRunner

import ipu_optim
from ipu_optim.cli import main
from ipu_optim.config import explanation
from ipu_optim.config.formats import yaml_text
from ipu_optim.spec.schedules import SCHEDULES
from tests.config.samples import CONFORMER, NATIVE, SAMPLES
from tests.config.test_inputs import INPUTS
from tests.shared import python

THREE_KEYS = {"optimizer": "AdamL", "loss_scale": 512, "replica": 2}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, config, *options, fails=False, **runner):
        (tmp_path / "run.yaml").write_text(yaml_text.dump(config))
        result = CliRunner(env={"COLUMNS": "100"}, **runner).invoke(
            main, [command, "run.yaml", *options], catch_exceptions=False
        )
        assert bool(result.exit_code) == fails, result.output
        return result.output

    return run


def has_row(text, *cells):
    return re.search(r"^ *" + " +".join(map(re.escape, cells)) + "$", text, re.MULTILINE)


def test_explain(run):
    text = run("explain", CONFORMER, "--set", "optimizer=sgdm", "--set", "clip_norm=2")
    assert text.startswith("run.yaml: graphcore_conformer dialect")
    assert has_row(text, "learning_rate.initial", "0.25", "lr (line 2), adim, warmup_steps")
    assert has_row(text, "momentum", "0.9 *", "default") and has_row(text, "replicas", "1 *", "as in the app")
    assert has_row(text, "clip_norm", "2", "command line") and has_row(text, "loss_scale", "512", "line 5")
    assert re.findall(r"^  \d  (\w+)", text, re.MULTILINE) == [
        "scale",
        "accumulate",
        "average",
        "unscale",
        "clip",
        "update",
        "count",
    ]
    assert has_row(text, "4 bytes per float32 parameter", "momentum 4")
    assert has_row(text, "step", "4", "128", "end of the warm-up") and "128 │" in text and "█" in text
    assert has_row(text, "learning_rate_factor", "512", "loss_scale (line 5)") and "scheduled rate times 512" in text


def test_explain_marks_only_what_was_assumed(run):
    text = run("explain", {**NATIVE, "loss_scale": "dynamic", "exclude_from_weight_decay": ["[bold]"]})
    assert has_row(text, "loss_scale", "dynamic", "line 9") and has_row(text, "beta1", "0.9 *", "default")
    assert has_row(text, "learning_rate.decay_steps", "1000", "total_steps (line 8)")
    assert has_row(text, "moving_average.decay", "0.99", "moving_average (line 12)")
    assert "[[bold]]" in text and "loss_scale.initial=32768" in text


@pytest.mark.representatives(2)
@pytest.mark.parametrize("dialect", SAMPLES)
def test_explain_fits_a_plain_terminal(dialect, run):
    lines = run("explain", SAMPLES[dialect], charset="ascii").splitlines()
    assert dialect in lines[0] and all(len(line) <= 100 and line == line.rstrip() for line in lines)


def test_explain_as_json(run):
    report = json.loads(run("explain", NATIVE, "--json", "--steps", "0,50,1e2,600", "--set", "learning_rate.final=0"))
    assert list(report) == ["dialect", "config", "steps", "learning_rates", "warnings", "refusals"]
    assert (report["dialect"], report["steps"], report["warnings"]) == ("native", [0, 50, 100, 600], [])
    assert report["learning_rates"] == pytest.approx([0, 0.0005, 0.001, 0.0005])
    assert ipu_optim.from_config(report["config"]).learning_rate_at(600) == report["learning_rates"][-1]


def test_explain_describes_a_file_that_convert_refuses(run):
    config, reason = {**CONFORMER, "replcia": 2}, "line 7: replcia: 2 is not valid"
    text, report = run("explain", config), json.loads(run("explain", config, "--json"))
    assert has_row(text, "replicas", "1 *", "as in the app") and reason in text.partition("Refused")[2]
    assert report["config"]["replicas"] == 1 and reason in report["refusals"][0]
    assert reason in run("convert", config, fails=True)
    assert run("convert", config, "--ignore", "replcia") == run("convert", CONFORMER)
    assert "Refused" not in run("explain", config, "--ignore", "replcia")
    assert "Did you mean 'replcia'" in run("explain", config, "--ignore", "replca", fails=True)


def test_explain_lists_rates_by_epoch(run):
    config = json.loads((INPUTS / "returnn_rates_by_epoch.json").read_text())
    text = run("explain", config)
    assert has_row(text, "optimizer", "nadam", "nadam (line 4)")
    for row in ("epochs 1 to 3", "0.002"), ("epochs 4 to 8", "0.001"), ("epochs 9 to 12", "0.00025"):
        assert has_row(text, *row)
    text = run("explain", SAMPLES["returnn"], "--set", "num_epochs=null")
    assert has_row(text, "epoch 1", "0.001") and has_row(text, "from epoch 2", "as Newbob (multi_epoch) decides")


def test_explain_with_the_rate_from_the_last_stage(run):
    assert "supplied by the last stage" in run("explain", THREE_KEYS)
    assert json.loads(run("explain", THREE_KEYS, "--json", "--steps", "3"))["learning_rates"] == [None]
    assert "no curve" in run("explain", THREE_KEYS, "--plot", "rate.png", fails=True)


def test_plot(run, tmp_path, monkeypatch):
    image = pytest.importorskip("matplotlib.image")
    run("explain", NATIVE, "--plot", "rate.png")
    pixels = image.imread(tmp_path / "rate.png")
    rows, columns = ((pixels[..., 2] - pixels[..., 0]) > 0.4).nonzero()  # The blue line.
    peak = (columns[rows == rows.min()].mean() - columns.min()) / (columns.max() - columns.min())
    assert peak == pytest.approx(100 / 1100, abs=0.02)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "plot extra" in run("explain", NATIVE, "--plot", "rate.png", fails=True)


@pytest.mark.representatives(3)
@pytest.mark.parametrize(
    ("name", "options", "float32", "float16"),
    [
        ("sgd", {}, 0, 4),
        ("adam", {"amsgrad": True, "master_weights": False}, 12, 12),
        ("adam", {"state_dtype": {"m": "float16"}, "master_weights": True}, 6, 10),
        ("sgdm", {"moving_average": 0.9, "gradient_accumulation_count": 4, "replicas": 2}, 8, 12),
        ("stock", {}, 8, 12),
    ],
)
def test_bytes_per_parameter(name, options, float32, float16, scratch_registry):
    ipu_optim.register("stock")(lambda learning_rate: tf.compat.v1.train.AdamOptimizer(learning_rate))
    function = ipu_optim.get(name)(0.1, **options)
    assert [sum(explanation.state_bytes(function, dtype).values()) for dtype in ("float32", "float16")] == [
        float32,
        float16,
    ]


def test_convert_prints_yaml_and_keeps_the_sections(run):
    text = run("convert", {**NATIVE, "loss_scale": "dynamic", "moving_average": 0.999})
    config = yaml.safe_load(text)
    assert ipu_optim.from_config(config) == ipu_optim.from_config("run.yaml")
    assert all(config[section] == NATIVE[section] for section in ("task", "trainer", "tune"))
    assert "loss_scale: dynamic\n" in text and "decay_steps: 1000\n" in text


def test_convert_warns_and_never_replaces_its_input(run, tmp_path):
    assert "Warning: run.yaml, line 2" in run("convert", NATIVE, "--optimizer", "sgdm", "-o", "native.yaml")
    assert ipu_optim.from_config("native.yaml").to_config()["optimizer"] == "sgdm"
    run("convert", CONFORMER, "-o", "./run.yaml", fails=True)
    assert yaml.safe_load((tmp_path / "run.yaml").read_text()) == CONFORMER


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "clip_nrom=1"], "Did you mean 'clip_norm'"),
        (["--set", "clip_norm"], "key=value"),
        (["--set", "state_dtype.x=float16"], "no such slot"),
        (["--set", "state_dtype.x=float16", "--json"], "no such slot"),
        (["--steps", "1,x"], "whole numbers"),
        (["--steps", "-1"], "whole numbers"),
        (["--plot", "rate.txt"], ".png"),
        (["--base", "absent.yaml"], "no such file"),
        (["--dialect", "deepmd"], "expected a mapping"),
    ],
)
def test_a_mistake_ends_in_one_message(options, message, run):
    *usage, last = run("explain", NATIVE, *options, fails=True).splitlines()
    assert last.startswith("Error: ") and message in last
    assert not usage or usage[0].startswith("Usage")


def test_list():
    runner = CliRunner(env={"COLUMNS": "120"})
    text = runner.invoke(main, ["list"]).output
    assert {*ipu_optim.available(), *SCHEDULES, "common", "warmup"} <= set(re.findall(r"^\w+", text, re.MULTILINE))
    one = runner.invoke(main, ["list", "AdamL"]).output
    assert has_row(one, "epsilon", "1e-06", "Added to the root of v.") and "cosine" not in one
    assert "Did you mean 'cosine'" in runner.invoke(main, ["list", "cosin"]).output


@pytest.mark.processes
def test_help_and_a_bad_file_need_no_tensorflow(tmp_path):
    script = """
import sys
from click.testing import CliRunner
from ipu_optim.cli import main
for arguments in (["--help"], ["explain", "--help"], ["convert", "-h"], ["list", "--help"]):
    assert "Usage" in CliRunner().invoke(main, arguments).output
assert "no such file" in CliRunner().invoke(main, ["explain", "absent.yaml"]).output
print(sorted({"tensorflow", "matplotlib"} & set(sys.modules)))
"""
    assert python("-c", script, cwd=tmp_path).stdout.strip() == "[]"


@pytest.mark.processes
def test_a_reader_that_has_left_is_no_error_to_tell_of(tmp_path):
    (tmp_path / "run.yaml").write_text("optimizer: adam\nlearning_rate: 0.1\n")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        command = [sys.executable, "-m", "ipu_optim", "convert", tmp_path / "run.yaml"]
        done = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (1, "")


@pytest.mark.processes
def test_a_mistake_is_all_that_a_new_process_prints(tmp_path):
    (tmp_path / "run.yaml").write_text("optimizer: adam\nlearning_rate: 0.1\nstate_dtype: {x: float16}\n")
    done = python("-m", "ipu_optim", "explain", "run.yaml", cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(r"Error: .*state_dtype.x.*\n", done.stderr), done.stderr
