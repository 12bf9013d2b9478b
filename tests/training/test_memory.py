"""Memory is measured in a process of its own, where no other test has left any to reuse."""

import json
import sys
from pathlib import Path

import pytest

from ipu_optim.training import train
from tests.shared import FULL, ROOT, full, python
from tests.training import tasks

pytestmark = pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads memory from /proc")


def megabytes(pid="self"):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 / 2**20


def long_run(folder):
    """Ten times the usual length, with a hundred validations and more checkpoints than that."""
    steps, sizes = 10_000 if FULL else 1000, []
    intervals = dict.fromkeys(["validation_interval", "checkpoint_interval", "summary_interval"], steps // 100)
    config = tasks.everything(**intervals)
    config["task"] = {"dropout": 0.1} if FULL else {**config["task"], "ballast": 100_000}
    train(config, run_dir=folder, steps=steps, on_validation=lambda *_: sizes.append(megabytes()), quiet=True)
    return sizes


def many_trials(folder):
    """Measure the study's process, and those that it keeps, after each trial."""
    from ipu_optim.training import tune
    from ipu_optim.training.tuning import trial

    sizes, run = [], trial.run

    def measured(*arguments):
        outcome = run(*arguments)
        kept = [pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()]
        sizes.append(sum(map(megabytes, ["self", *kept])))
        return outcome

    trial.run = measured
    search = {"trials": 30, "space": {"learning_rate": {"low": 1e-4, "high": 0.1, "log": True}}}
    tune(
        {**tasks.config(None, {"train_steps": 20, "validation_interval": 5}), "tune": search},
        run_dir=folder,
        quiet=True,
    )
    return sizes


@pytest.mark.parametrize(
    "work",
    ["long_run", pytest.param("many_trials", marks=full)],
)
@pytest.mark.slow
def test_memory_stays_flat(tmp_path, work):
    sizes = json.loads(python("-m", "tests.training.test_memory", work, tmp_path, cwd=ROOT).stdout)
    print(work, "MB:", [round(size, 1) for size in sizes[len(sizes) // 10 - 1 :: len(sizes) // 10]])
    assert len(sizes) >= 30
    assert min(sizes[-5:]) - max(sizes[: len(sizes) // 5]) < 15


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
