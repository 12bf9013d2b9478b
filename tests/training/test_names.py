"""A run's checkpoint finds its weights whichever Keras has named them."""

import json

import numpy as np
import pytest
import tensorflow as tf

from ipu_optim.state.variables import named
from ipu_optim.training import Task, warm_start
from ipu_optim.training.storage.checkpoints import Checkpoints
from ipu_optim.training.storage.names import stored_names
from tests.released.storing import gone_on
from tests.released.test_stored import ENVIRONMENTS, FIXTURES
from tests.released.with_groups import runs
from tests.training.tasks import X, Y, assert_same_bits, run, stored

RELEASED = FIXTURES.with_name("format-1-with-groups")


@pytest.mark.representatives(1)
@pytest.mark.parametrize("written_in", ENVIRONMENTS)
def test_a_released_run_of_nested_layers_goes_on_under_either_keras(tmp_path, written_in):
    name = "run_of_nested_layers"
    expected = json.loads((RELEASED / written_in / "expected.json").read_text())[name]
    actual = gone_on(runs.OWN[name], RELEASED / written_in / name, tmp_path)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("written_in", ENVIRONMENTS)
def test_a_warm_start_from_it(written_in):
    folder, task = RELEASED / written_in / "run_of_nested_layers", runs.nested_layers()
    with tf.GradientTape() as tape:
        task.stages[1](*task.stages[0](tf.ones([2, 3]), tf.ones([2, 1])))
    weights = named(tape.watched_variables())
    warm_start(folder, weights.values())
    kernel = "block/kernel" if written_in == "current" else "block/dense/kernel"
    assert_same_bits({0: weights["block/dense/kernel"].numpy()}, {0: stored(folder)[f"weights/{kernel}"]})


def layers():
    def dense(name):
        return tf.keras.layers.Dense(3, use_bias=False, name=name)

    body, head, other = tf.keras.Sequential([tf.keras.Input([3]), dense("a")], name="body"), dense("z"), dense("y")
    for layer in head, other:
        layer.build((2, 3))
    return Task([lambda x, y: (body(x), y), lambda h, y: (other(head(h)) - y) ** 2], (X, Y), 2)


def test_a_run_goes_on_from_the_names_of_the_other_keras(tmp_path):
    by_keras = [["a/kernel", "kernel", "kernel_1"], ["body/a/kernel", "z/kernel", "y/kernel"]]
    ours = list(run(tmp_path / "own", 2, layers).weights)
    by_keras.remove(ours)
    theirs = dict(zip(ours, by_keras[0]))
    _, record, tensors = Checkpoints(tmp_path / "own").newest()

    def their_key(key):
        name = next((name for name in ours if f"{key}/".startswith((f"weights/{name}/", f"slots/{name}/"))), None)
        return key.replace(name, theirs[name]) if name else key

    tensors = {their_key(key): value for key, value in tensors.items()}
    tensors["weights/seed_generator/seed_generator_state"] = np.int64([1, 8])  # As releases stored for a Dropout.
    Checkpoints(tmp_path / "other").save(record._replace(weights=[theirs[name] for name in record.weights]), tensors, 1)
    for folder in "own", "other":
        run(tmp_path / folder, 4, layers)
    assert_same_bits(stored(tmp_path / "other"), stored(tmp_path / "own"))


@pytest.mark.parametrize(
    ("ours", "theirs", "in_order", "fits"),
    [
        (["b/d/kernel", "b/kernel"], ["b/kernel", "b/kernel_1"], True, True),
        (["l/lstm_cell/kernel"], ["l/lstm_cell_3/kernel"], False, True),
        (["s/z/w", "s/y/w"], ["z/w", "y/w"], False, True),
        (["w", "w_1"], ["z/w", "y/w"], False, False),
        (["layer_1/w"], ["layer_2/w"], True, False),
        (["w_1"], ["w_2"], True, False),
        (["a/w"], ["w", "b"], True, False),
    ],
)
def test_names_are_paired_only_beyond_doubt(ours, theirs, in_order, fits):
    weights = {name: tf.Variable(0.0, name=name) for name in ours}
    found = stored_names(weights, set(theirs), theirs if in_order else ())
    assert found == dict(zip(ours, theirs if fits else ours))
