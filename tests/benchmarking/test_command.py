"""`ipu-optim bench`. Most tests stand in for the variants' processes, and give the speeds themselves."""

import csv
import json
import os
import textwrap
import time

import pytest
from click.testing import CliRunner

from ipu_optim.benchmarking import grid, processes
from ipu_optim.cli import main
from tests.sdk.stand_in import SITE
from tests.shared import ROOT, python
from tests.training import tasks

PROGRAM = ROOT / "tests/benchmarking/programs.py"


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", *map(str, arguments)])


def saved(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "train.py").write_text("")
    return tmp_path


@pytest.fixture
def calls(here, monkeypatch):
    """A variant's speed is its first argument, times `calls.factor`. It fails if that is no number."""

    class Calls(list):
        factor, interrupt_at = 1, None

    made = Calls()

    def call(function, arguments, timeout, environment):
        if len(made) == made.interrupt_at:
            raise KeyboardInterrupt
        made.append(arguments["args"] or arguments["settings"])
        made.spared_before = arguments["older_than"]
        text = [*arguments["args"], "1"][0]
        if not text.isdigit():
            return processes.Outcome(None, f"No good: {text}", f"It printed {text}")
        result = {"examples_per_second": int(text) * made.factor, "spread": 0.02, "compile_seconds": 1.0}
        return processes.Outcome({**result, "input_examples_per_second": 45.0}, None, "")

    monkeypatch.setattr(processes, "call", call)
    monkeypatch.setattr(grid.reporting, "plot", lambda *_: None)
    return made


def test_what_was_written_since_an_interruption_is_spared_too(calls, here):
    calls.interrupt_at = 1
    bench("--vary=n=1,2", "train.py", "{n}")
    calls.interrupt_at, meanwhile = None, time.time()
    assert "Going on" in bench("--vary=n=1,2", "train.py", "{n}").output
    assert calls.spared_before >= meanwhile


def test_a_grid_goes_on_after_a_failure(calls, here):
    result = bench("--vary", "a=10,bad,40", "--vary", "b=[1,2],{x: 1, y: [2]}", "train.py", "{a}", "-b={b}", "{c}")
    assert calls == [[a, f"-b={b}", "{c}"] for a in ("10", "bad", "40") for b in ("[1,2]", "{x: 1, y: [2]}")]
    rows = saved(here / "bench-results/train-1")["results"][::2]
    assert [(row["ratio"], row["error"], row["input_is_the_limit"]) for row in rows] == [
        (0.25, None, False),
        (None, "No good: bad", None),
        (1, None, True),
    ]
    assert result.exit_code == 0 and (here / "bench-results/train-1/variant-3.log").read_text() == "It printed bad"
    for words in "Backend cpu", "nothing of an IPU's", "No good: bad", "The input pipeline is the limit":
        assert words in result.output
    assert bench("train.py", "bad").exit_code == 1


def test_an_interrupted_grid_goes_on_and_a_finished_one_is_kept(calls, here):
    arguments, calls.interrupt_at = ("--vary", "a=1,2,3", "train.py", "{a}"), 2
    assert bench(*arguments).exit_code == 130
    assert len(saved(here / "bench-results/train-1")["results"]) == 2
    calls.interrupt_at = None
    bench("train.py", "7"), bench(*arguments), bench(*arguments)
    assert [int(*each) for each in calls] == [1, 2, 7, 3, 1, 2, 3]
    assert [len(saved(here / f"bench-results/train-{n}")["results"]) for n in (1, 2, 3)] == [3, 1, 3]


def test_a_grid_starts_afresh_if_the_program_has_changed(calls, here):
    arguments, calls.interrupt_at = ("--vary", "a=1,2", "train.py", "{a}"), 1
    bench(*arguments)
    calls.interrupt_at = None
    (here / "train.py").write_text("# changed")
    bench(*arguments)
    assert calls == [["1"], ["1"], ["2"]]


@pytest.mark.parametrize(("factor", "code"), [(2, 0), (0.93, 0), (0.9, 1)])
def test_a_slowdown_beyond_the_noise(calls, here, factor, code):
    bench("--vary", "a=10,20", "train.py", "{a}")
    calls.factor = factor
    result = bench("--baseline", "bench-results/train-1/results.json", "--vary", "a=20,30", "train.py", "{a}")
    assert (result.exit_code, "a=20: it takes 11% longer" in result.output) == (code, bool(code))
    assert "no speed for {'a': '30'}" in result.output


def test_a_variant_that_fails_now_is_a_slowdown(calls, here):
    row = {"settings": {"a": "bad"}, "examples_per_second": 1}
    (here / "old.json").write_text(json.dumps({"results": [row]}), "utf-16")  # As PowerShell redirects it.
    result = bench("--baseline", "old.json", "--vary", "a=bad,1", "train.py", "{a}")
    assert (result.exit_code, "fails now" in result.output) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--vary", "a=1", "train.py", "--a"], "no argument has {a}"),
        (["--vary", "a", "train.py", "{a}"], "write NAME=a,b"),
        (["--vary", "a=1,,2", "train.py", "{a}"], "write NAME=a,b"),
        (["--vary", "a=1", "--vary", "a=2", "train.py", "{a}"], "each name once"),
        (["train.py", "--vary", "a=1"], "--vary comes before"),
        (["--set", "a=1", "train.py"], "--set changes a config"),
        (["a.yaml", "--vary", "a=1"], "Options come before a.yaml"),
        (["--compile-only", "train.py"], "needs Graphcore's SDK"),
        (["--ipu-version", "ipu21", "train.py"], "only acts with --compile-only"),
        (["--baseline", "a.yaml", "train.py"], "is not the JSON"),
        (["--baseline", "nan.json", "train.py"], "examples_per_second"),
        (["--baseline", "ipu.json", "train.py"], "is of the backend ipu"),
        (["--baseline", "empty.json", "train.py"], "none of these variants"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(calls, here, arguments, message):
    (here / "a.yaml").write_text("optimizer: adam")
    (here / "ipu.json").write_text('{"results": [], "machine": {"backend": "ipu"}}')
    (here / "nan.json").write_text('{"results": [{"examples_per_second": NaN}]}')
    (here / "empty.json").write_text('{"results": []}')
    result = bench(*arguments)
    assert (result.exit_code > 0, calls, (here / "bench-results").exists()) == (True, [], False)
    assert message in result.output


def test_values_stay_text_and_secrets_are_not_kept(calls, here):
    values = "a==cmd(),-1e-3,\x1b[2J,db://me:hunter2@host"
    result = bench("--vary", values, "--vary", "api_key=hunter2", "train.py", "{a}", "{api_key}")
    folder = here / "bench-results/train-1"
    rows = list(csv.DictReader((folder / "results.csv").read_text().splitlines()))
    assert [row["settings.a"] for row in rows][:2] == ["'=cmd()", "-1e-3"]
    shown = result.output + bench("--vary=api_key=hunter2", "train.py", "{api_key}").output
    assert "\x1b" not in shown
    assert "hunter2" not in shown + "".join(path.read_text() for path in here.glob("bench-results/*/*"))


@pytest.mark.processes
@pytest.mark.parametrize(
    ("function", "arguments", "failure"),
    [
        ("subprocess:call", {"args": "sleep 600", "shell": True}, "It passed the time limit of 3 s."),
        ("subprocess:call", {"args": "kill -9 $PPID", "shell": True}, "It was killed, as happens when the host runs"),
        ("json:loads", {"s": "{"}, "Exit status 1: json.decoder.JSONDecodeError"),
    ],
)
def test_a_process_that_fails_has_a_cause(function, arguments, failure):
    assert processes.call(function, arguments, timeout=3 if "limit" in failure else 60).failure.startswith(failure)


@pytest.mark.processes
def test_a_script_keeps_its_files_and_waits_for_its_data(here):
    script = """
        import pathlib, shutil, sys, tempfile, time
        from tests.benchmarking.programs import *

        def slowly():
            while time.sleep(0.05) is None:
                yield 0.0, np.ones((BATCH, 2))

        if sys.argv[1] == "deletes":
            shutil.rmtree("run", ignore_errors=True)
        open("run/log.txt", "a").write("more")
        pathlib.Path("run/config.txt").write_text("new")
        with tempfile.TemporaryDirectory() as folder:
            open(f"{folder}/train.py", "w").write("named like an old file")
        assert (open("run/log.txt").read(), open("run/config.txt").read()) == ("oldmore", "new")
        tf.train.CheckpointManager(tf.train.Checkpoint(), "run", 1).save()
        try:
            specs = data().element_spec
            Pipeline(lambda: tf.data.Dataset.from_generator(slowly, output_signature=specs), 2).in_a_strategy()
        finally:
            open("run/finished", "w")
    """
    (here / "train.py").write_text(textwrap.dedent(script))
    (here / "run").mkdir()
    for name in "log.txt", "config.txt":
        (here / "run" / name).write_text("old")
    done = python("-m", "ipu_optim", "bench", "--json", "--seconds=1", "--vary", "a=deletes,no", "train.py", "{a}")
    deletes, waits = json.loads(done.stdout)["results"]
    assert deletes["error"].startswith("PermissionError: The program would delete or replace run/")
    assert (waits["error"], waits["input_is_the_limit"]) == (None, True)
    assert {path.name: path.read_text() for path in (here / "run").iterdir()} == {"log.txt": "old", "config.txt": "old"}
    assert (here / "bench-results/train-1/results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.processes
def test_a_config_is_varied_by_its_keys(here):
    path = tasks.write(tasks.config(), here)
    options = "--set=gradient_accumulation_count=3", "--vary=trainer.pipeline.schedule=grouped,sequential"
    bench("--seconds=0.1", *options, path)
    grouped, sequential = saved(here / "bench-results/config-1")["results"]
    assert "gradient_accumulation_count" in grouped["error"]
    assert (sequential["error"], sequential["micro_batches_per_run"], sequential["loss_is_finite"]) == (None, 30, True)


@pytest.mark.processes
def test_on_the_stand_in_a_compilation_is_cached_for_the_measurement(here, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [SITE, ROOT])))
    monkeypatch.delenv("IPU_OPTIM_BACKEND", raising=False)

    def run(*options):
        done = python("-m", "ipu_optim", "bench", "--json", *options, "train.py", "in_a_session", "{width}")
        return json.loads(done.stdout)["results"]

    (here / "train.py").write_text(PROGRAM.read_text())
    small, large = run("--compile-only", "--vary=width=100,200")
    assert (small["fits"], small["tile_bytes"], small["examples_per_second"]) == (True, 800, None)
    assert (large["fits"], "Out of memory" in large["error"]) == (False, True)
    (timed,) = run("--seconds=0.1", "--vary=width=100")
    assert (timed["tile_bytes"], timed["cycles_per_micro_batch"], timed["replicas"]) == (800, 6000 / 8, 2)
    assert timed["notes"] == ["The executable came from the cache, so nothing was compiled."]
    (here / "train.py").write_text(PROGRAM.read_text().replace("(2, self.width)", "(2, self.width + 1)"))
    (changed,) = run("--compile-only", "--vary=width=100")
    assert (changed["tile_bytes"], changed["notes"]) == (808, [])
    assert len(list(here.glob("bench-results/cache/*/executables/*"))) == 1
