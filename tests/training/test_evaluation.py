"""Scoring without training, held against NumPy."""

import json

import numpy as np
import pytest
import safetensors
import tensorflow as tf
from click.testing import CliRunner

from ipu_optim import ConfigError, ConfigWarning
from ipu_optim.cli import main
from ipu_optim.training import Task, TrainingError, evaluate, warm_start
from ipu_optim.training.storage import exporting
from tests.training import tasks
from tests.training.tasks import TRAINING, X, Y

WEIGHTS = {"first": tasks.FIRST[:, 4:], "second": tasks.SECOND[4:]}


def scores_of(weights):
    error = X[TRAINING:] @ weights["first"] @ weights["second"] - Y[TRAINING:]
    return pytest.approx({"loss": np.mean(error**2), "close": np.mean(abs(error) < 0.5)}, rel=1e-5)


def exported(folder, weights=WEIGHTS, name="model.safetensors"):
    exporting.write(folder / name, weights, 1)
    return folder / name


@pytest.mark.slow
def test_a_run_its_best_step_and_its_export(tmp_path):
    options = {"moving_average": 0.9, "trainer": {"validation_interval": 2, "maximize": True}}
    early, late = (tasks.run(tmp_path / "run", steps, **options) for steps in (2, 6))
    config, files = tasks.write(tasks.config(**options), tmp_path), sorted(tmp_path.rglob("*"))
    assert late.best_step == 2
    assert evaluate(config, run_dir=tmp_path / "run", settings=["replicas=2"]) == scores_of(late.weights)
    result = CliRunner().invoke(main, ["evaluate", str(config), f"--run-dir={tmp_path}/run", "--best", "--json"])
    assert json.loads(result.output) == scores_of(early.weights)
    assert sorted([*files, config]) == sorted([*tmp_path.rglob("*"), config])

    CliRunner().invoke(main, ["export", f"{tmp_path}/run", f"--output={tmp_path}/model.safetensors"])
    assert evaluate(config, weights=tmp_path / "model.safetensors") == scores_of(late.weights)
    CliRunner().invoke(main, ["export", f"{tmp_path}/run", "--all", f"--output={tmp_path}/all.npz"])
    with pytest.raises(TrainingError, match="without --all"):
        evaluate(config, weights=tmp_path / "all.npz")
    with pytest.warns(ConfigWarning, match="trainer.seed was .* and is 5"):
        evaluate(config, run_dir=tmp_path / "run", settings=["trainer.seed=5"])
    with pytest.raises(ConfigError, match="Give its config too"):
        evaluate(run_dir=tmp_path / "run")
    with pytest.warns(ConfigWarning, match="task.width was unset and is 5"), pytest.raises(TrainingError, match="3, 5"):
        evaluate(config, run_dir=tmp_path / "run", settings=["task.width=5"])


@pytest.mark.representatives(1)
@pytest.mark.parametrize("name", ["model.safetensors", "model.npz"])
def test_exported_weights_are_scored(tmp_path, name):
    assert evaluate(tasks.config(), weights=exported(tmp_path, name=name)) == scores_of(WEIGHTS)


def test_a_run_starts_from_exported_weights(tmp_path):
    trainer = {"initial_checkpoint": str(exported(tmp_path))}
    tasks.assert_close(tasks.run(tmp_path / "run", 1, trainer=trainer, learning_rate=1e-9).weights, WEIGHTS)
    with safetensors.safe_open(tmp_path / "model.safetensors", "np") as file:
        assert file.metadata()["format"] == "tf"


def test_bfloat16_and_text_come_back(tmp_path):
    values = {"brain": tf.constant([1.5, -3e30], tf.bfloat16), "words": tf.constant(["a", "é"])}
    variables = {name: tf.Variable(value[::-1]) for name, value in values.items()}
    warm_start(exported(tmp_path, {name: value.numpy() for name, value in values.items()}), variables)
    assert [variables[name].numpy().tolist() for name in values] == [x.numpy().tolist() for x in values.values()]


def test_weights_of_another_model_are_refused(tmp_path):
    path = exported(tmp_path, {"first": WEIGHTS["first"], "third": WEIGHTS["second"]})
    with pytest.raises(TrainingError, match=r"second is not in the checkpoint\n +third is only in the checkpoint"):
        evaluate(tasks.config(), weights=path)


@pytest.mark.parametrize("name", ["model.safetensors", "model.npz"])
def test_a_file_that_was_cut_short(tmp_path, name):
    path = exported(tmp_path, name=name)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(TrainingError, match=f"{name} cannot be read"):
        evaluate(tasks.config(), weights=path)


def test_what_is_missing_is_named(tmp_path):
    def unvalidated():
        task = tasks.regression()
        return Task(task.stages, task.train, task.batch_size, outputs=task.outputs)

    with pytest.raises(ConfigError, match="no validation data"):
        evaluate(tasks.config(unvalidated), weights=exported(tmp_path))
    with pytest.raises(TrainingError, match="has no checkpoint"):
        evaluate(tasks.config(), run_dir=tmp_path)
    with pytest.raises(ConfigError, match="either"):
        evaluate(tasks.config(), weights=exported(tmp_path), best=True)
