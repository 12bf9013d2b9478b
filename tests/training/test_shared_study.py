"""A study on a real database server, which listens on a Unix socket alone."""

import glob
import os
import shutil
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import pytest

from ipu_optim import ConfigError
from ipu_optim.training import TrainingError
from tests.training import tasks
from tests.training.test_tuning import RATE, study_of
from tests.training.test_workers import started

optuna = pytest.importorskip("optuna")
pytest.importorskip("psycopg2")

from ipu_optim.training import tune  # noqa: E402
from ipu_optim.training.tuning import trial  # noqa: E402

PASSWORD = "not-for-messages"


@pytest.fixture
def server():
    programs = shutil.which("pg_ctl") or max(glob.glob("/usr/lib/postgresql/*/bin/pg_ctl"), default=None)
    if not programs:
        pytest.skip("needs PostgreSQL's pg_ctl")
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        user = []
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(folder, "nobody")
            user = ["runuser", "--user=nobody", "--"]

        def control(*arguments, check=True):
            command = [*user, programs, "--silent", f"--pgdata={folder}/data", *arguments]
            subprocess.run(command, cwd=folder, check=check, timeout=300)

        def start():
            control("start", f"--log={folder}/log", f"--options=-h '' -k {folder} -F")

        control("initdb", "--options=--username=tuner --auth=trust --no-sync")
        start()
        url = f"postgresql+psycopg2://tuner:{PASSWORD}@/postgres?host={folder}"
        yield SimpleNamespace(url=url, start=start, stop=lambda: control("stop"))
        control("stop", "--mode=immediate", check=False)


def trials_on(server):
    storage = optuna.storages.RDBStorage(server.url)
    try:
        return optuna.load_study(study_name="ipu-optim", storage=storage).trials
    finally:
        storage.engine.dispose()


@pytest.mark.slow
def test_machines_that_start_together_share_the_trials(tmp_path, server):
    config = tasks.write(study_of({"learning_rate": RATE}, {"train_steps": 4}, trials=4, storage=server.url), tmp_path)
    command = [sys.executable, "-m", "ipu_optim", "tune", config, "--run-dir"]
    with started([*command, tmp_path / "a"]) as first, started([*command, tmp_path / "b"]) as second:
        outputs = [process.communicate(timeout=600) for process in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0), outputs
    trials = [each for each in trials_on(server) if each.params]
    assert [each.state.name for each in trials] == ["COMPLETE"] * 4
    assert len({each.params["learning_rate"] for each in trials}) == 4
    folders = sorted(path.name for path in tmp_path.glob("[ab]/trials/*"))
    assert folders == [f"ipu-optim-{each.number:04d}" for each in trials]


@pytest.mark.processes
def test_a_connection_that_was_dropped_during_a_trial_is_opened_again(tmp_path, server, monkeypatch):
    def run(config, folder, report, request):
        server.stop()
        server.start()
        report(1, 0.5)
        return trial.Outcome(0.5)

    monkeypatch.setattr(trial, "run", run)
    assert (
        tune(study_of({"learning_rate": RATE}, trials=1, storage=server.url), run_dir=tmp_path, quiet=True).score == 0.5
    )


@pytest.mark.processes
@pytest.mark.parametrize("reports", [True, False])
def test_a_server_that_goes_away_costs_no_trial(tmp_path, server, monkeypatch, reports):
    source, folders = study_of({"learning_rate": RATE}, trials=1, storage=server.url), []

    def run(config, folder, report, request):
        folders.append(folder)
        if len(folders) == 1:
            server.stop()
        if reports:
            report(1, 0.5)
        return trial.Outcome(0.5)

    monkeypatch.setattr(trial, "run", run)
    with pytest.raises(TrainingError, match=r"database.*same command") as lost:
        tune(source, run_dir=tmp_path, quiet=True)
    with pytest.raises(ConfigError, match="cannot be opened") as down:
        tune(source, run_dir=tmp_path, quiet=True)
    assert PASSWORD not in f"{lost.value} {down.value}"

    server.start()
    assert tune(source, run_dir=tmp_path, quiet=True).score == 0.5
    assert folders[0] == folders[1]
