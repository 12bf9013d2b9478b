"""A run that is resumed with another number of examples to a step."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

from ipu_optim.training import Task, train
from tests.sdk import stand_in
from tests.training.tasks import config, log
from tests.training.test_loop import SEQUENTIAL

EXAMPLES = 32
COSINE = {"schedule": "cosine", "initial": 1.0}
TWICE, HALF = ["replicas=2"], ["task.batch_size=2"]


def slope(batch_size=4, examples=EXAMPLES):
    """The gradient is 1, so the weight falls by each rate."""
    w, data = tf.Variable(0.0, name="w"), np.ones(examples, np.float32)
    return Task([lambda x: w * x, lambda h: h], data, batch_size, data[:4], pipeline_options=SEQUENTIAL)


def part(folder, epochs, *settings, trainer=None, **options):
    """Run until the validation after `epochs` further epochs, or to the end."""
    seen = []
    trainer = {"summary_interval": 1, **(trainer or {"epochs": 4})}
    source = config({"name": slope}, trainer, **{"optimizer": "sgd", "learning_rate": COSINE, **options})

    def stop(step, scores):
        seen.append(step)
        return len(seen) == epochs

    return train(source, run_dir=folder, settings=settings, on_validation=stop, quiet=True)


def rates(folder, first=0):
    """Return the epochs that lay behind each step, and its rate."""
    entries = log(folder, "train")
    starts = np.array([0.0, *(entry["epoch"] for entry in entries[:-1])])
    return starts[first:], [entry["learning_rate"] for entry in entries[first:]]


def cosine(share):
    return pytest.approx((1 + np.cos(np.pi * share)) / 2, abs=1e-6)


def as_the_release_wrote_it(folder):
    """Keep only the fields that the records of version 0.1 have."""
    released = "step", "position", "num_examples", "optimizer", "config", "scores", "score", "maximize"
    for path in (folder / "checkpoints").iterdir():
        reader = tf.train.load_checkpoint(str(path / "state"))
        tensors = {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}
        record = json.loads(tensors["trainer/record"])
        tensors["trainer/record"] = json.dumps({key: record[key] for key in released})
        shutil.rmtree(path)
        names = list(tensors)
        values = [tf.constant(value) for value in tensors.values()]
        tf.raw_ops.SaveV2(
            prefix=str(path / "state"), tensor_names=names, shape_and_slices=[""] * len(names), tensors=values
        )


@pytest.mark.representatives(1)
@pytest.mark.parametrize(
    ("change", "released", "ends"),
    [
        (TWICE, False, [20, 24]),
        (["gradient_accumulation_count=2"], True, [20, 24]),
        (HALF, False, [32, 48]),
        (HALF, True, [32, 48]),
    ],
)
def test_four_epochs_in_all_on_one_curve(tmp_path, change, released, ends):
    part(tmp_path, 2)
    if released:
        as_the_release_wrote_it(tmp_path)
    result = part(tmp_path, None, *change)
    assert [entry["step"] for entry in log(tmp_path, "validation")] == [8, 16, *ends]
    assert log(tmp_path, "train")[-1]["epoch"] == 4
    epochs, actual = rates(tmp_path)
    assert actual == cosine(epochs / 4)
    assert result.weights["w"] == pytest.approx(-sum(actual))


def test_changes_add_up_and_a_plain_resume_is_none(tmp_path):
    rate = {**COSINE, "decay_epochs": 3}
    for change in [], HALF, HALF, TWICE:
        part(tmp_path, 1, *change, learning_rate=rate, warmup={"epochs": 1})
    epochs, actual = rates(tmp_path, 8)
    assert (len(actual), actual) == (16 + 16 + 4, cosine((epochs - 1) / 3))


def test_a_warm_up_in_steps_does_not_start_again(tmp_path):
    part(tmp_path, 2, warmup_steps=12, first_step=1)
    part(tmp_path, None, *TWICE, warmup_steps=12, first_step=1)
    epochs, actual = rates(tmp_path, 16)
    assert (len(actual), actual) == (8, cosine((8 * epochs + 1 - 12) / 20))


@pytest.mark.representatives(1)
@pytest.mark.parametrize(
    ("options", "curve"),
    [
        ({"learning_rate": 1.0, "warmup": {"fraction": 0.75}}, [0, 1 / 3, 2 / 3, 1, 1]),
        (
            {"learning_rate": {"schedule": "constant", "value": 1, "cooldown_start": 8, "cooldown_fraction": 0.5}},
            [1, 1, 0.5, 0, 0],
        ),
    ],
)
def test_a_share_of_a_run_in_epochs_stays_that_share(tmp_path, options, curve):
    part(tmp_path, 2, **options)
    part(tmp_path, None, *TWICE, **options)
    epochs, actual = rates(tmp_path)
    assert actual == pytest.approx(np.interp(epochs, range(5), curve), abs=1e-6)


def test_newbob_still_decides_at_the_end_of_each_epoch(tmp_path):
    options = {"learning_rate": 1.0, "warmup": {"epochs": 2}, "trainer": {"train_steps": 40, "newbob": "constant"}}
    part(tmp_path, 1, **options)
    part(tmp_path, None, *HALF, **options)
    assert [entry["step"] for entry in log(tmp_path, "validation")] == [8, 24, 40]
    epochs, actual = rates(tmp_path)
    assert actual == pytest.approx(np.minimum(epochs / 2, 1))


def test_a_stated_batch_size_may_follow_the_change(tmp_path):
    rate = {**COSINE, "decay_epochs": 4}
    part(tmp_path, 2, learning_rate=rate, batch_size=4)
    part(tmp_path, None, *TWICE, learning_rate=rate, batch_size=8)
    epochs, actual = rates(tmp_path)
    assert (len(actual), actual) == (24, cosine(epochs / 4))


def test_the_schedule_goes_on_in_ops_that_the_sdk_has(tmp_path):
    source = config(trainer={"epochs": 2, "summary_interval": 1}, learning_rate={**COSINE, "initial": 0.01})
    with stand_in.in_use():  # An epoch has 6 steps, and then 3.
        train(source, run_dir=tmp_path, on_validation=lambda *_: True, quiet=True)
        train({**source, "replicas": 2}, run_dir=tmp_path, quiet=True)
    assert np.multiply(rates(tmp_path, 6)[1], 100) == cosine(np.array([6, 8, 10]) / 12)


def test_lengths_in_steps_stay_steps(tmp_path):
    trainer = {"train_steps": 12, "validation_interval": 4}
    part(tmp_path, 1, trainer=trainer)
    part(tmp_path, None, *TWICE, trainer=trainer)
    assert rates(tmp_path)[1] == cosine(np.arange(12) / 12)
