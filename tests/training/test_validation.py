"""A score is the mean over all of the validation data, and only scores of the same validation are compared."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from ipu_optim.training import Task, TrainingError, train
from tests.shared import ROOT
from tests.training import tasks
from tests.training.tasks import log, saved_steps, stored
from tests.training.test_export import export
from tests.training.test_loop import SEQUENTIAL


def distance(held_out=(0,), batch_size=4, shuffles=False, factor=1.0):
    """One weight goes down from 0 by the rate in each step. Validation measures how far it is from each example."""
    w = tf.Variable(0.0, name="w")

    def first(x, training):
        x = tf.reshape(x, [batch_size])  # As in many a model for an IPU, no other size would do.
        return w * x if training else factor * tf.abs(w - x)

    validation = tf.data.Dataset.from_tensor_slices(np.float32(held_out))
    validation = validation.shuffle(len(held_out)) if shuffles else validation
    stages = [first, lambda h: tf.reduce_mean(h)]
    return Task(stages, np.ones(batch_size, np.float32), batch_size, validation, pipeline_options=SEQUENTIAL)


def config(trainer=None, learning_rate=1.0, **task):
    return tasks.config({"name": f"{__name__}:distance", **task}, trainer, optimizer="sgd", learning_rate=learning_rate)


def run(folder, steps, *args, settings=(), **kwargs):
    return train(config(*args, **kwargs), run_dir=folder, steps=steps, settings=settings, quiet=True)


def exported_best(folder):
    return float(export(folder, "--best").output.splitlines()[-1])


@pytest.mark.representatives(1)
@pytest.mark.parametrize(
    ("size", "batch_size", "replicas", "shuffles"), [(7, 4, 1, False), (17, 6, 2, True), (3, 5, 4, False)]
)
def test_every_example_counts_once(tmp_path, size, batch_size, replicas, shuffles):
    held_out = (np.arange(size) ** 2).tolist()
    task = {"held_out": held_out, "batch_size": batch_size, "shuffles": shuffles}
    result = run(tmp_path, 1, settings=[f"replicas={replicas}"], **task)
    assert result.scores["loss"] == pytest.approx(np.mean(held_out) + 1, rel=1e-6)


def test_the_last_examples_count_by_their_weight_output(tmp_path):
    x, tokens = np.float32([1, 2, 3, 4, 50, 60, 70]), np.float32([1, 0, 2, 3, 5, 1, 4])

    def task():
        w = tf.Variable(1.0)
        stages = [lambda x, n: (w * x, n), lambda h, n: (tf.reduce_sum(h * n) / tf.reduce_sum(n), tf.reduce_sum(n))]
        return Task(stages, {"x": x, "n": tokens}, 4, {"x": x, "n": tokens}, ("loss", "weight"))

    result = tasks.run(tmp_path, 1, task, optimizer="sgd", learning_rate=0.0)
    assert result.scores["loss"] == pytest.approx(np.average(x, weights=tokens))


def test_a_part_of_shuffled_data_is_the_same_part_each_time(tmp_path, capsys):
    source = config({"validation_steps": 1, "validation_interval": 1}, 0.0, held_out=list(range(99)), shuffles=True)
    for steps in 2, 3:
        train(source, run_dir=tmp_path, steps=steps)
    assert len({entry["loss"] for entry in log(tmp_path, "validation")}) == 1
    assert "scored again" not in capsys.readouterr().out


def test_the_best_is_chosen_on_the_validation_that_the_run_has_now(tmp_path):
    held_out, each_step = [0] * 4 + [-3] * 8, {"validation_interval": 1, "checkpoint_interval": 1}
    assert run(tmp_path, 3, {**each_step, "validation_steps": 1}, held_out=held_out)[3:] == (1, 1)
    result = run(tmp_path, 4, {**each_step, "max_to_keep": 1}, held_out=held_out)  # Now 5/3, 4/3, 1 and 2.
    assert (result.best_step, result.best_score, result.scores["loss"], result.weights["w"]) == (3, 1, 2, -4)
    assert (saved_steps(tmp_path), exported_best(tmp_path)) == ([3, 4], -3)


def test_a_finished_run_scores_the_data_that_it_has_now(tmp_path):
    trainer = {"validation_interval": 1, "checkpoint_interval": 1}
    assert run(tmp_path, 2, trainer)[2:] == ({"loss": 2}, 1, 1)
    assert run(tmp_path, 2, trainer, held_out=[-100])[2:] == ({"loss": 98}, 2, 98)
    assert exported_best(tmp_path) == -2
    with pytest.raises(TrainingError, match="validation loss of a checkpoint is not finite"):
        run(tmp_path, 2, trainer, held_out=[np.nan])
    assert exported_best(tmp_path) == -2


@pytest.mark.representatives(1)
@pytest.mark.parametrize("looks_first", [False, True])
def test_newbob_does_not_take_another_validation_for_a_worse_model(tmp_path, looks_first):
    trainer = {"validation_interval": 1, "newbob": "relative"}
    for steps, factor in [(2, 1), *[(2, 100)] * looks_first, (3, 100)]:
        run(tmp_path, steps, trainer, held_out=[-10], factor=factor)
    history = json.loads((tmp_path / "newbob.json").read_text())
    assert [(epoch["learning_rate"], epoch["score"]) for epoch in history] == [(1, 900), (1, 800), (1, 700), (1, None)]


@pytest.mark.slow
def test_workers_score_every_example_and_score_checkpoints_again(tmp_path, network):
    trainer, held_out = {"validation_interval": 1, "checkpoint_interval": 1}, [0, 0, 0, 0, -7, -7, -14]
    run(tmp_path / "run", 2, trainer, settings=["replicas=2"], held_out=[-0.5])
    path = tasks.write(config({**trainer, "train_steps": 3}, held_out=held_out), tmp_path)
    command = [*network, sys.executable, "-m", "ipu_optim", "train", path, "--run-dir", tmp_path / "run", "--workers=2"]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True, timeout=600).stdout
    first, _, third = (np.mean(np.abs(np.add(held_out, step))) for step in (1, 2, 3))
    assert log(tmp_path / "run", "validation")[-1]["loss"] == pytest.approx(third)
    assert f"The best loss is {first:.5g}, at step 1" in output
    assert stored(tmp_path / "run")["weights/w"] == -3
