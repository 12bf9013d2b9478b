"""Training and tuning neither print nor store the password in a URL."""

import traceback

import pytest
from click.testing import CliRunner

from ipu_optim import ConfigError, training
from ipu_optim.cli import main
from tests.config.test_passwords import PIECES, URLS
from tests.shared import ROOT, python
from tests.training import tasks, test_tuning
from tests.training.test_tuning import trials_in

quick_trials = test_tuning.quick_trials


def from_a_database(url, width=4, password="Hun7ter2"):
    if width is None:
        raise LookupError(f"nothing at {url}")
    assert url in URLS.values() and password == "Hun7ter2"
    return tasks.regression(width)


def config(**task):
    return tasks.config({"name": f"{__name__}:from_a_database", "url": URLS["at"], **task}, {"train_steps": 2})


def assert_has_none(text):
    assert not any(piece in text for piece in PIECES), text[-2000:]


def everything_in(folder):
    return "".join(path.read_text("latin-1") for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("sqlite://me:Hun7@x:ter2@/x", "write @ as %40"),
        ("sqlite://me:Hun7{ter2}@/x", "{ as %7B"),
        ("sqlite://me:Hun7ter2/x", "cannot be opened"),
        ("sqlite://me:Hun7@ter2@/x", "write @ as %40"),
    ],
)
def test_a_url_that_cannot_be_opened(tmp_path, url, message):
    pytest.importorskip("optuna")
    source = {**tasks.config(), "tune": {"space": {"learning_rate": [1]}, "storage": url}}
    with pytest.raises(ConfigError, match=message) as caught:
        training.tune(source, run_dir=tmp_path)
    assert_has_none("".join(traceback.format_exception(caught.type, caught.value, caught.tb)))


def test_a_misspelt_key(tmp_path):
    pytest.importorskip("optuna")
    with pytest.raises(ConfigError, match="Did you mean 'storage'") as caught:
        training.tune({**tasks.config(), "tune": {"storge": URLS["long"]}}, run_dir=tmp_path)
    assert_has_none(str(caught.value))


@pytest.mark.processes
def test_a_study_whose_task_has_one(tmp_path):
    pytest.importorskip("optuna")
    source = {**config(), "tune": {"space": {"task.width": [4, None]}, "trials": 4, "sampler": "random"}}
    command = ["tune", str(tasks.write(source, tmp_path)), "--run-dir", str(tmp_path / "study")]
    output = CliRunner().invoke(main, command).output
    assert "nothing at pg://me:***@db/x" in output
    assert "Give that value again with --set" in (tmp_path / "study/best.yaml").read_text()
    refusal = CliRunner().invoke(main, [*command, f"--set=task.url={URLS['query']}"]).output
    assert "task.url was pg://me:***@db/x and is" in refusal
    assert CliRunner().invoke(main, command).exit_code == 0
    assert_has_none(output + refusal + everything_in(tmp_path / "study"))


def test_choices_that_differ_only_in_their_secrets(tmp_path, quick_trials):
    space = {"task.url": [URLS["plain"], URLS["at"]], "task.password": ["Hun7ter2"]}
    source = {**config(), "tune": {"space": space, "trials": 5, "sampler": "random"}}
    best = training.tune(source, run_dir=tmp_path, quiet=True)
    assert best.config["task"]["url"] in space["task.url"] and best.values["task.password"] == "Hun7ter2"
    assert len({trial.params["task.url"] for trial in trials_in(tmp_path / "study.db")}) == 2
    assert_has_none(everything_in(tmp_path))
    with pytest.raises(ConfigError, match=r"task.url has a mask .* --set task.url="):
        training.train(tmp_path / "best.yaml", run_dir=tmp_path / "again")


def test_a_study_that_has_its_choices_in_clear_goes_on(tmp_path, quick_trials):
    optuna, choices = pytest.importorskip("optuna"), [URLS["plain"], URLS["at"]]
    older = optuna.create_study(storage=f"sqlite:///{tmp_path}/study.db", study_name="ipu-optim")
    trial = older.ask()
    url = trial.suggest_categorical("task.url", choices)
    trial.set_user_attr("folder", "trials/first")
    older.tell(trial, -1.0)
    best = training.tune(
        {**config(), "tune": {"space": {"task.url": choices}, "trials": 3}}, run_dir=tmp_path, quiet=True
    )
    assert (best.values, len(trials_in(tmp_path / "study.db"))) == ({"task.url": url}, 3)


def test_a_checkpoint_has_no_secret(tmp_path):
    training.train(config(password="Hun7ter2"), run_dir=tmp_path, quiet=True)
    assert '"task.password": "***"' in everything_in(tmp_path)
    assert_has_none(everything_in(tmp_path))


@pytest.mark.slow
def test_a_run_whose_task_has_one(tmp_path, capsys):
    for steps in 2, 4:
        training.train(config(), run_dir=tmp_path / "run", steps=steps)
    assert "task.url" not in capsys.readouterr().out
    command = ["-m", "ipu_optim", "train", tasks.write(config(width=None), tmp_path), "--run-dir", tmp_path / "run"]
    errors = python(*command, check=False, cwd=ROOT).stderr
    assert "LookupError: nothing at pg://me:***@db/x" in errors
    assert_has_none(errors + everything_in(tmp_path / "run"))
