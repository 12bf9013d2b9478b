"""Run folders with odd names, with symbolic links, and on a disk that fills."""

import json
import os
import resource
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from ipu_optim import training
from ipu_optim.cli import main
from ipu_optim.training import TrainingError
from tests.keras_optimizer.networks import IS_KERAS_3
from tests.released.test_stored import FIXTURES
from tests.training import tasks
from tests.training.tasks import run, saved_steps

NOT_UTF_8 = os.fsdecode(b"caf\xe9")
RELEASED = FIXTURES / ("current" if IS_KERAS_3 else "sdk-like")


def study(trials, task=None, **trainer):
    """With no further options, the config of the study that the release stored."""
    pytest.importorskip("optuna")
    config = tasks.config({"shuffle": "no", **(task or {})}, {"train_steps": 4, "max_to_keep": 1, **trainer})
    space = {"learning_rate": {"low": 1e-3, "high": 0.1, "log": True}}
    return {**config, "tune": {"space": space, "sampler": "random", "trials": trials}}


def command(name, config, folder, *options):
    result = CliRunner().invoke(main, [name, str(tasks.write(config, folder.parent)), f"--run-dir={folder}", *options])
    assert isinstance(result.exception, (SystemExit, type(None))), repr(result.exception)
    return result


def trials_in(folder, scratch):
    optuna = pytest.importorskip("optuna")
    copy = shutil.copy(folder / "study.db", scratch / "copy.db")
    return optuna.load_study(study_name="ipu-optim", storage=f"sqlite:///{copy}").trials


@pytest.mark.processes
@pytest.mark.parametrize("name", ["what?1", f"p%41{{x}}\\{NOT_UTF_8}"], ids=["query", "the_rest"])
def test_a_study_is_in_its_folder_whatever_the_name(tmp_path, name):
    assert command("tune", study(1), tmp_path / name).exit_code == 0
    assert sorted(os.listdir(tmp_path)) == ["config.json", name]
    assert [each.state.name for each in trials_in(tmp_path / name, tmp_path)] == ["COMPLETE"]


@pytest.mark.processes
@pytest.mark.parametrize(("name", "old"), [("what?1", "what"), ("p%41", "pA/study.db")])
def test_a_study_that_the_release_misplaced_goes_on(tmp_path, name, old):
    config = study(3)
    shutil.copytree(RELEASED / "study", tmp_path / name)
    (tmp_path / old).parent.mkdir(exist_ok=True)
    before = (tmp_path / name / "study.db").replace(tmp_path / old).read_bytes()
    assert f"kept this folder's study in {tmp_path / old}" in command("tune", config, tmp_path / name).output
    numbers = [x for each in trials_in(tmp_path / name, tmp_path) for x in (each.params["learning_rate"], each.value)]
    assert numbers == pytest.approx(json.loads((RELEASED / "expected.json").read_text())["study"][:6], rel=1e-5)
    assert len(os.listdir(tmp_path / name / "trials")) == 3
    assert (tmp_path / old).read_bytes() == before


@pytest.mark.processes
def test_a_new_folder_takes_over_no_other_folders_study(tmp_path):
    shutil.copy(RELEASED / "study/study.db", tmp_path / "what")
    assert "trial 0 " in command("tune", study(1), tmp_path / "what?2").output


def on_a_small_disk(shuffle, marker):
    """While the file `marker` exists, writes fail beyond as many bytes as it says."""
    if Path(marker).exists():
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(Path(marker).read_text()), resource.RLIM_INFINITY))
    return tasks.regression(shuffle=shuffle, ballast=10_000)


@pytest.mark.processes
def test_a_full_disk_stops_a_study_and_costs_no_trial(tmp_path):
    task, folder = {"name": f"{__name__}:on_a_small_disk", "marker": str(tmp_path / "full")}, tmp_path / "study"
    training.tune(study(1, task), run_dir=folder, quiet=True)
    for room in 0, 20_000:  # For nothing at all, and for everything but a checkpoint.
        (tmp_path / "full").write_text(str(room))
        result = command("tune", study(2, task), folder)
        assert (result.exit_code, "no trial is lost" in result.output) == (1, True), result.output
    (tmp_path / "full").unlink()
    training.tune(study(2, task), run_dir=folder, quiet=True)
    _, *stopped, last = trials_in(folder, tmp_path)
    assert (last.state.name, [each.params for each in stopped]) == ("COMPLETE", [last.params] * 2)


@pytest.mark.processes
def test_trials_that_a_full_disk_used_up_under_the_release_run_again(tmp_path):
    optuna = pytest.importorskip("optuna")
    shutil.copytree(RELEASED / "study", tmp_path / "study")
    stored = optuna.load_study(study_name="ipu-optim", storage=f"sqlite:///{tmp_path}/study/study.db")
    error = {"error": "OSError: [Errno 28] No space left on device"}
    stored.add_trial(optuna.trial.create_trial(state=optuna.trial.TrialState.FAIL, user_attrs=error))
    training.tune(study(3), run_dir=tmp_path / "study", quiet=True)
    assert stored.trials[-1].state.name == "COMPLETE"


def test_a_run_in_a_folder_whose_name_is_not_utf_8(tmp_path):
    folder, config = tmp_path / NOT_UTF_8 / "run", tasks.config(None, {"checkpoint_interval": 2})
    folder.parent.mkdir()
    assert command("train", config, folder, "--steps=4").exit_code == 0
    assert CliRunner().invoke(main, ["export", str(folder)]).output.startswith("# step 4\n")
    assert "native dialect" in CliRunner().invoke(main, ["explain", str(folder.parent / "config.json")]).output
    (folder / "checkpoints/step-00000004/state.index").unlink()
    output = command("train", config, folder, "--steps=4").output
    assert "step-00000004 is damaged" in output
    assert "Resuming from step 2" in output


def test_a_checkpoint_may_be_a_link_and_its_target_stays(tmp_path):
    folder, trainer = tmp_path / "run", {"max_to_keep": 1}
    run(folder, 2, None, trainer)
    (folder / "checkpoints/step-00000002").rename(tmp_path / "archive")
    for name in "step-00000002", ".partial-step-00000001", "step-00000003.damaged":
        (folder / "checkpoints" / name).symlink_to(tmp_path / "archive")
    (folder / "checkpoints/step-00000003").symlink_to(tmp_path / "unmounted")
    with pytest.warns(RuntimeWarning, match="step-00000003 is a symbolic link to .*unmounted, which does not exist"):
        run(folder, 4, None, trainer)
    assert (saved_steps(folder), len(os.listdir(tmp_path / "archive"))) == ([4], 2)
    assert tasks.stored(folder)["optimizer/applied_steps"] == 4


@pytest.mark.parametrize("link", ["run", "run/checkpoints"])
def test_a_broken_link_to_a_folder_is_refused_before_anything_is_lost(tmp_path, link):
    if link != "run":
        (tmp_path / "run").mkdir()
        (tmp_path / "run/log.jsonl").write_text('{"step": 9, "kind": "train"}\n')
    (tmp_path / link).symlink_to(tmp_path / "unmounted")
    with pytest.raises(TrainingError, match=f"{link} is a symbolic link to .*unmounted"):
        run(tmp_path / "run", 2)
    assert link == "run" or tasks.log(tmp_path / "run", "train") == [{"step": 9, "kind": "train"}]
