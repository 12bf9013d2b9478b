"""What is scored, what is saved and what is exported are one model, and it is finite."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from click.testing import CliRunner

from ipu_optim.cli import main
from ipu_optim.training import Task, TrainingError, train, warm_start
from tests.shared import ROOT
from tests.training import tasks
from tests.training.tasks import X, Y, log, run, saved_steps, stored
from tests.training.test_loop import SEQUENTIAL, scalar_task

pytestmark = pytest.mark.filterwarnings("ignore:A stage or compute_gradients assigns")
EACH_STEP = {"checkpoint_interval": 1, "max_to_keep": 2}


def normalized(outlier_at=None, validates=True):
    """Batch norm on the inputs, whose even and odd micro-batches differ, and then a matrix."""
    norm = tf.keras.layers.BatchNormalization(momentum=0.5, name="norm")
    w = tf.Variable(np.ones((3, 1), np.float32), name="w")
    x = X + np.float32(np.arange(len(X)) // 4 % 2)[:, None]
    if outlier_at is not None:
        x[outlier_at, 0] = 1e30
    stages = [lambda x, y, training: (norm(x, training=training), y), lambda h, y: (h @ w - y) ** 2]
    validation = (x[48:], Y[48:]) if validates else None
    return Task(stages, (x[:48], Y[:48]), 4, validation, shuffle_buffer=0, pipeline_options=SEQUENTIAL)


def assert_all_finite(folder):
    for step in saved_steps(folder):
        assert [key for key, value in stored(folder, step).items() if not np.isfinite(value).all()] == []


def test_ruined_statistics_are_not_saved_and_the_last_good_checkpoint_stays(tmp_path):
    task = {"name": normalized, "outlier_at": 9, "validates": False}  # In step 3.
    trainer = {**EACH_STEP, "allow_nonfinite_loss": True}
    with pytest.raises(TrainingError, match=r"Step 3 cannot be saved.*norm/moving_\w+ is not .*step 2 is untouched"):
        run(tmp_path, 6, task, trainer, skip_nonfinite=True)
    assert saved_steps(tmp_path) == [1, 2]
    assert_all_finite(tmp_path)
    with pytest.raises(TrainingError, match="Step 3 has made weights/norm/moving_"):
        run(tmp_path, 6, task, {**trainer, "debug_nonfinite": True}, skip_nonfinite=True)


def overflowing():
    peak = tf.Variable(1e30, trainable=False, name="peak")
    return scalar_task(lambda h: h + 0 * tf.minimum(peak.assign(peak * 1e30), 1.0), validation=np.float32([1]))()


@pytest.mark.processes
def test_a_trial_that_could_save_nothing_has_failed(tmp_path):
    pytest.importorskip("optuna")
    source = tasks.config({"name": f"{__name__}:overflowing"}, {"train_steps": 1})
    path = tasks.write({**source, "tune": {"space": {"learning_rate": [0.1]}, "trials": 1}}, tmp_path)
    result = CliRunner().invoke(main, ["tune", str(path), f"--run-dir={tmp_path}"])
    assert (result.exit_code, "not finite" in result.output) == (1, True)


def test_the_norm_of_a_skipped_gradient_is_not_saved(tmp_path):
    run(tmp_path, 2, scalar_task(tf.sqrt, np.float32([1, 0])), skip_nonfinite=True)
    assert stored(tmp_path)["optimizer/skipped_steps"] == 1
    assert_all_finite(tmp_path)


def test_a_mask_that_is_infinite_from_the_start_is_saved(tmp_path):
    def task():
        mask = tf.Variable([0.0, -np.inf], trainable=False, name="mask")
        return scalar_task(lambda h: tf.reduce_max(h + mask))()

    for steps in 1, 2:
        run(tmp_path, steps, task)
    assert saved_steps(tmp_path) == [1, 2]


def test_the_weights_that_were_scored_are_handed_out(tmp_path):
    def exported(*flags):
        return float(CliRunner().invoke(main, ["export", str(tmp_path), *flags]).output.splitlines()[-1])

    task = scalar_task(validation=np.float32([1]))
    result = run(tmp_path, 2, task, optimizer="sgd", learning_rate=1.0, moving_average=0.5)  # From 1 to -1.
    assert exported("--best") == exported() == result.weights["w"] == result.best_score == -0.25
    assert exported("--best", "--raw") == exported("--raw") == -1
    weight = tf.Variable(0.0, name="w")
    warm_start(tmp_path, [weight])
    assert weight.numpy() == -0.25


def test_export_best_of_a_released_run(tmp_path):
    shutil.copytree(ROOT / "tests/training/format-1", tmp_path / "checkpoints")  # It kept a moving average.
    rows = CliRunner().invoke(main, ["export", "--best", str(tmp_path)]).output.splitlines()[-4:]
    assert np.float32(rows).tolist() == stored(tmp_path)["slots/second/average"].ravel().tolist()


@pytest.mark.slow
def test_workers_score_the_statistics_that_are_saved(tmp_path, network):
    trainer = {"train_steps": 8, "validation_interval": 2, "newbob": {"threshold": -0.1}}
    source = tasks.config({"name": f"{__name__}:normalized"}, trainer)
    command = ["-m", "ipu_optim", "train", tasks.write(source, tmp_path), "--run-dir", tmp_path / "two", "--workers", 2]
    subprocess.run([*network, sys.executable, *map(str, command)], cwd=ROOT, check=True, timeout=600)
    train({**source, "replicas": 2}, run_dir=tmp_path / "one", quiet=True)
    two, one = ([entry["loss"] for entry in log(tmp_path / name, "validation")] for name in ("two", "one"))
    assert two == pytest.approx(one, rel=1e-5)

    saved = {key.rpartition("/")[2]: value for key, value in stored(tmp_path / "two").items() if "weights/" in key}
    x = X[48:] + np.float32(np.arange(24) // 4 % 2)[:, None]
    h = (x - saved["moving_mean"]) / np.sqrt(saved["moving_variance"] + 1e-3) * saved["gamma"] + saved["beta"]
    assert two[-1] == pytest.approx(np.mean((h @ saved["w"] - Y[48:]) ** 2), rel=1e-5)
