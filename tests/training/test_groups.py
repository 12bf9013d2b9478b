"""Groups, and options that change, in the trainer and in a search."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import ipu_optim
from ipu_optim import ConfigError
from ipu_optim.training import Task, TrainingError, train
from ipu_optim.training.tuning import search
from tests import registered
from tests.training.tasks import log, stored
from tests.training.test_late_weights import task

GROUPS = [{"name": "late", "match": "^b", "start_step": 4, "learning_rate_scale": 0.5}]


def run(folder, steps, quiet=True, **options):
    """Every gradient is 1, so a step of Adam with the right bias correction is as long as the rate."""
    config = {"optimizer": "adam", "learning_rate": 1, "task": task, **options}
    train(config, run_dir=folder, steps=steps, quiet=quiet)
    return [stored(folder)[f"weights/{name}"] for name in "ab"]


def test_a_run_prints_its_groups_logs_them_and_unfreezes_after_resuming(tmp_path, capsys):
    assert_allclose(run(tmp_path, 2, quiet=False, groups=GROUPS), [-2, 0], rtol=1e-4)
    printed = capsys.readouterr().out
    assert "Group late (1 parameter, from step 4): b\nThe rest (1 parameter): a\n" in printed
    assert "gradient_norm/late" not in printed
    assert_allclose(run(tmp_path, 8, groups=GROUPS), [-8, -2], rtol=1e-4)
    assert [(e["learning_rate/late"], e["gradient_norm/late"]) for e in log(tmp_path, "train")] == [(0, 1), (0.5, 1)]


def test_a_run_resumes_with_more_weights_and_other_groups(tmp_path, capsys):
    run(tmp_path, 20, var_list="a", moving_average=0.5)
    assert_allclose(run(tmp_path, 22, quiet=False, moving_average=0.5), [-22, -2], rtol=1e-4)
    assert "no optimizer state yet, and start afresh: b\n" in capsys.readouterr().out
    everything = [{"name": "all", "match": ".", "learning_rate_scale": 2}]
    assert_allclose(run(tmp_path, 24, groups=everything, moving_average=0.5), [-26, -6], rtol=1e-4)
    assert_allclose(run(tmp_path, 26, moving_average=0.5), [-28, -8], rtol=1e-4)
    with pytest.raises(TrainingError, match="optimizer state for b, which does not train now"):
        run(tmp_path, 28, var_list="a", moving_average=0.5)


def test_so_does_one_whose_optimizer_makes_its_own_variables(tmp_path, scratch_registry):
    ipu_optim.register("own")(registered.own_momentum)
    run(tmp_path, 1, optimizer="own", var_list="a")
    assert_allclose(run(tmp_path, 2, optimizer="own"), [-2.5, -1])


def test_a_group_takes_over_the_moments_of_an_initial_checkpoint(tmp_path):
    run(tmp_path / "first", 20)
    trainer = {"initial_checkpoint": str(tmp_path / "first")}
    assert_allclose(run(tmp_path / "second", 6, groups=GROUPS, trainer=trainer), [-26, -21], rtol=1e-4)


def test_schedules_in_epochs_keep_their_pace_when_steps_grow(tmp_path):
    def two_weights():
        a, b = tf.Variable(0.0, name="a"), tf.Variable(0.0, name="b")
        return Task([lambda x: a * x, lambda h: h + b], np.ones(16, np.float32), 1)

    by_epoch = {"schedule": "interpolated", "boundary_epochs": [0, 4], "values": [8, 4]}
    groups = [{"name": "own", "match": "^b", "learning_rate": by_epoch}]
    options = {"optimizer": "sgd", "task": two_weights, "warmup_steps": 0, "loss_scale": by_epoch, "groups": groups}
    run(tmp_path, 4, gradient_accumulation_count=4, **options)
    run(tmp_path, 7, gradient_accumulation_count=8, **options)  # Its last step begins after two epochs.
    last = log(tmp_path, "train")[-1]
    assert (last["learning_rate"], last["learning_rate/own"], last["loss_scale"]) == (1, 6, 6)


def test_a_search_reaches_into_a_group():
    config = {"optimizer": "adam", "task": {"name": "text"}, "groups": [{"match": "a"}, *GROUPS]}
    values = {"groups.late.start_step": 9, "groups.0.weight_decay.initial": 0.1}
    space = {key: [value] for key, value in values.items()}
    assert list(search.tune_options({**config, "tune": {"space": space}}).space) == list(values)
    assert search.with_values(config, values)["groups"] == [
        {"match": "a", "weight_decay": {"initial": 0.1}},
        {**GROUPS[0], "start_step": 9},
    ]
    assert config["groups"] == [{"match": "a"}, {**GROUPS[0], "start_step": 4}]
    with pytest.raises(ConfigError, match=r"tune.space.groups.lat.start_step: there is no group 'lat'.*'late'\?"):
        search.tune_options({**config, "tune": {"space": {"groups.lat.start_step": [1]}}})
