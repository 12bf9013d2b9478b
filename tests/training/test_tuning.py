import itertools
import math
import signal
import sys

import pytest
import yaml

from ipu_optim import ConfigError
from ipu_optim.config.reading import read
from ipu_optim.training import TrainingError, train
from tests.training import tasks
from tests.training.tasks import log, saved_steps
from tests.training.test_workers import started, wait_for

optuna = pytest.importorskip("optuna")
sqlalchemy = pytest.importorskip("sqlalchemy")

from ipu_optim.training import tune  # noqa: E402
from ipu_optim.training.tuning import trial  # noqa: E402

RATE = {"low": 1e-4, "high": 1.0, "log": True}


def study_of(space, trainer=None, **options):
    return {**tasks.config(None, trainer), "tune": {"space": space, **options}}


def trials_in(path):
    return optuna.load_study(study_name="ipu-optim", storage=f"sqlite:///{path}").trials


@pytest.fixture
def quick_trials(monkeypatch):
    """Replaces training by a formula, where the search is what is tested. Lists the configs that were run."""
    configs = []

    def run(config, folder, report, request):
        configs.append(config)
        score = abs(math.log10(config["learning_rate"]) + 2) + (config["optimizer"] != "adam")
        any(report(step, score + 3 - step) for step in (1, 2, 3))
        return trial.Outcome(score)

    monkeypatch.setattr(trial, "run", run)
    return configs


@pytest.mark.processes
def test_real_trials_fail_alone_and_the_best_config_trains_to_its_score(tmp_path):
    source = study_of({"task.crash": [None, "kill"], "task.width": [4, "wide"]}, {"train_steps": 4}, trials=12)
    best = tune({**source, "tune": {**source["tune"], "sampler": "random"}}, run_dir=tmp_path, quiet=True)
    errors = " ".join(each.user_attrs.get("error", "") for each in trials_in(tmp_path / "study.db"))
    assert "ended by a signal (Killed)" in errors
    assert "task.width: 'wide' is not valid" in errors
    assert len(list((tmp_path / "trials").iterdir())) <= 4  # No combination ran twice.
    assert best.values == {"task.crash": None, "task.width": 4}
    assert best.score == log(best.run_dir, "validation")[-1]["loss"]
    assert train(tmp_path / "best.yaml", run_dir=tmp_path / "again", quiet=True).best_score == best.score


def test_text_that_looks_like_a_number_stays_text_in_the_best_config(tmp_path, quick_trials):
    source = study_of({"learning_rate": RATE}, {"initial_checkpoint": "1e3"}, trials=1)
    tune(source, run_dir=tmp_path, quiet=True)
    assert read(tmp_path / "best.yaml").data["trainer"]["initial_checkpoint"] == "1e3"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_a_stopped_study_goes_on_inside_its_trial(tmp_path, number):
    """The task holds its trial up for as long as a file exists."""
    (tmp_path / "hold").touch()
    (tmp_path / f"held_{number.name}.py").write_text(HELD)
    trainer = {"train_steps": 100, "checkpoint_interval": 2, "steps_per_loop": 1}
    source = study_of({"learning_rate": RATE}, trainer, trials=1)
    source["task"] = f"{tmp_path}/held_{number.name}.py:task"
    command = [sys.executable, "-m", "ipu_optim", "tune", tasks.write(source, tmp_path), "--run-dir", tmp_path]
    folder = tmp_path / "trials/ipu-optim-0000"
    with started(command) as process:
        wait_for(lambda: saved_steps(folder), process)
        process.send_signal(number)
        output, errors = process.communicate(timeout=600)
    assert "Traceback" not in errors
    assert number == signal.SIGKILL or (process.returncode, output.endswith("cancelled\n")) == (130, True)

    (tmp_path / "hold").unlink()
    assert tune(source, run_dir=tmp_path, quiet=True).run_dir == folder
    first, second = trials_in(tmp_path / "study.db")
    assert (first.state.name, second.state.name, first.params) == ("FAIL", "COMPLETE", second.params)
    assert "Resuming from step" in (folder / "output.txt").read_text()


HELD = """
import pathlib, time
import numpy as np, tensorflow as tf
from ipu_optim.training import Task

def slowly(x):
    time.sleep(0.05 * pathlib.Path(__file__).with_name("hold").exists())
    return x

def task():
    w = tf.Variable(1.0)
    data = tf.data.Dataset.from_tensor_slices(tf.ones(8))
    data = data.map(lambda x: tf.reshape(tf.numpy_function(slowly, [x], tf.float32), []))
    return Task([lambda x: w * x, lambda h: h * h], data, 1, np.ones(1, np.float32))
"""


@pytest.mark.processes
def test_a_pruned_trial_stops_training(tmp_path, monkeypatch):
    monkeypatch.setattr(optuna.pruners, "MedianPruner", lambda: optuna.pruners.ThresholdPruner(upper=0.0))
    with pytest.raises(TrainingError, match="No trial has succeeded"):
        tune(study_of({"learning_rate": RATE}, {"validation_interval": 2}, trials=1), run_dir=tmp_path, quiet=True)
    assert saved_steps(tmp_path / "trials/ipu-optim-0000") == [2]


@pytest.mark.representatives(1)
@pytest.mark.parametrize("sampler", ["tpe", "random", "evolutionary"])
def test_a_study_in_parts_equals_one_in_one_go(tmp_path, quick_trials, sampler):
    space = {"optimizer": ["adam", "sgdm"], "learning_rate": RATE}
    for name, counts in ("whole", [18]), ("parts", [5, 18, 18]):
        for count in counts:
            tune(study_of(space, trials=count, sampler=sampler), run_dir=tmp_path / name, quiet=True)
    half = len(quick_trials) // 2
    assert quick_trials[:half] == quick_trials[half:]
    assert len({str(config) for config in quick_trials}) == half > 12
    states = {each.state.name for each in trials_in(tmp_path / "whole/study.db")}
    assert states == {"COMPLETE", "PRUNED"}


def test_the_evolutionary_sampler_breeds_from_earlier_trials(tmp_path, quick_trials):
    space = {"learning_rate": RATE, "beta1": {"low": 0.1, "high": 0.9}, "beta2": {"low": 0.1, "high": 0.9}}
    tune(study_of(space, trials=12, sampler="evolutionary", population=4, pruner="none"), run_dir=tmp_path, quiet=True)
    parents = {config["beta1"] for config in quick_trials[:4]}
    assert len(parents) == 4
    assert any(config["beta1"] in parents for config in quick_trials[4:])


def test_any_option_can_be_searched(tmp_path, quick_trials):
    space = {
        "optimizer": ["adam", "sgdm"],
        "momentum": {"low": 0.5, "high": 0.9, "when": {"optimizer": "sgdm"}},
        "loss_scale": [128, {"initial": 8}],
        "task.width": {"low": 2, "high": 8, "step": 2},
        "trainer.newbob.decay": {"low": 0.5, "high": 1, "step": 0.25},
    }
    best = tune(study_of(space, trials=10, pruner="halving"), run_dir=tmp_path, quiet=True)
    assert {(c["optimizer"], "momentum" in c) for c in quick_trials} == {("adam", False), ("sgdm", True)}
    assert {str(c["loss_scale"]) for c in quick_trials} == {"128", "{'initial': 8}"}
    assert {repr(c["task"]["width"]) for c in quick_trials} <= {"2", "4", "6", "8"}
    assert {c["trainer"]["newbob"]["decay"] for c in quick_trials} <= {0.5, 0.75, 1.0}
    assert yaml.safe_load((tmp_path / "best.yaml").read_text()) == best.config
    assert best.config["optimizer"] == "adam"


def test_two_machines_share_a_study(tmp_path, quick_trials, monkeypatch):
    source = study_of({"learning_rate": RATE}, trials=6, storage=f"sqlite:///{tmp_path}/shared.db", pruner="none")
    run, calls = trial.run, itertools.count()

    def join_meanwhile(*arguments):
        number = next(calls)
        if number in (1, 2):  # One with a folder of its own, and then one that sees the first one's.
            tune(source, run_dir=tmp_path / ("there" if number == 1 else "here"), quiet=True)
        return run(*arguments)

    monkeypatch.setattr(trial, "run", join_meanwhile)
    tune(source, run_dir=tmp_path / "here", quiet=True)
    assert [each.state.name for each in trials_in(tmp_path / "shared.db")] == ["COMPLETE"] * 6
    assert len({config["learning_rate"] for config in quick_trials}) == 6


def test_a_machine_that_is_beaten_to_the_last_trial_stands_down(tmp_path, quick_trials, monkeypatch):
    source = study_of({"learning_rate": RATE}, trials=1, storage=f"sqlite:///{tmp_path}/shared.db")
    ask = optuna.Study.ask

    def ask_too_late(study):
        monkeypatch.setattr(optuna.Study, "ask", ask)
        tune(source, run_dir=tmp_path / "there", quiet=True)
        return ask(study)

    monkeypatch.setattr(optuna.Study, "ask", ask_too_late)
    tune(source, run_dir=tmp_path / "here", quiet=True)
    assert len(quick_trials) == 1


def test_a_machine_that_is_beaten_to_each_table_tries_again(tmp_path, quick_trials, monkeypatch):
    storage, attempts = optuna.storages.RDBStorage, itertools.count()

    def racing(url, **options):
        if next(attempts) < 5:
            raise sqlalchemy.exc.OperationalError("CREATE TABLE trials", (), Exception("table trials already exists"))
        monkeypatch.setattr(optuna.storages, "RDBStorage", storage)
        return storage(url, **options)

    monkeypatch.setattr(optuna.storages, "RDBStorage", racing)
    tune(study_of({"learning_rate": RATE}, trials=1), run_dir=tmp_path, quiet=True)
    assert len(quick_trials) == 1


def test_a_study_in_which_nothing_worked_can_be_mended(tmp_path, quick_trials, monkeypatch):
    source = study_of({"learning_rate": RATE}, trials=2)
    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="last one failed with: A typo"):
        patch.setattr(trial, "run", lambda *_: trial.Outcome(error="A typo."))
        tune(source, run_dir=tmp_path, quiet=True)
    for _ in range(2):
        tune(source, run_dir=tmp_path, quiet=True)
    assert len(quick_trials) == 2


def test_a_new_study_resumes_nothing_of_an_old_one(tmp_path, quick_trials):
    source = study_of({"learning_rate": RATE}, trials=1)
    old = tune(source, run_dir=tmp_path, quiet=True)
    (tmp_path / "study.db").unlink()
    assert tune(source, run_dir=tmp_path, quiet=True).run_dir != old.run_dir


def test_scores_of_different_configs_are_not_mixed(tmp_path, quick_trials):
    source = study_of({"learning_rate": RATE}, trials=1)
    tune(source, run_dir=tmp_path, quiet=True)
    tune(source, run_dir=tmp_path, settings=["tune.trials=2", "tune.space.learning_rate.high=2"], quiet=True)
    assert len(quick_trials) == 2
    with pytest.raises(ConfigError, match=r"task\.width was unset and is 5"):
        tune(source, run_dir=tmp_path, settings=["task.width=5"], quiet=True)
    with pytest.raises(ConfigError, match="cannot follow"):
        tune(source, run_dir=tmp_path, settings=["tune.trials=3", "tune.space.learning_rate.log=false"], quiet=True)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (tasks.config(), "tune.space is missing"),
        (study_of({"learning_rat": RATE}), "Did you mean 'learning_rate'"),
        (study_of({"task.widht": [1]}), "Did you mean 'task.width'"),
        (study_of({"trainer.score": ["loss"]}), "judged alike"),
        (study_of({"learning_rate": []}), "either some choices or a range"),
        (study_of({"learning_rate": {"low": 1, "high": 0.1}}), "a greater high"),
        (study_of({"learning_rate": {"low": 0, "high": 1, "log": True}}), "above 0"),
        (study_of({"beta1": {"choices": [0.5], "when": {"optimizer": "adam"}}}), "not an earlier key"),
        (study_of({"learning_rate.initial": RATE}), "Make it a mapping"),
        (study_of({"learning_rate": RATE}, population=4), "sampler: evolutionary"),
        (study_of({"learning_rate": RATE}, storage="study.db"), "cannot be opened"),
    ],
)
def test_a_bad_search_is_refused_before_any_trial(tmp_path, quick_trials, source, message):
    with pytest.raises(ConfigError, match=message):
        tune(source, run_dir=tmp_path, quiet=True)
    assert not quick_trials
