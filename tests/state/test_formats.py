"""Every optimizer through every format: save at some point, change one thing, and load.

The run then goes on as one that was never interrupted, or the load raises. `CHANGES` says which.
"""

import itertools
import random
from typing import Any, NamedTuple

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import ipu_optim
from ipu_optim import RestoreError
from ipu_optim._compat.keras import IS_KERAS_3, keras
from ipu_optim.training import Task, TrainingError, train
from tests import registered
from tests.shared import FULL
from tests.training.tasks import stored

v1 = tf.compat.v1
factory = registered.factory
COUNT, CALLS = 4, 12
START = {"a": np.float32([[1, -1], [0.5, 2]]), "b": np.float32([[-2, 0.5], [1, 3]])}
OPTIONS = {"learning_rate": 0.125, "gradient_accumulation_count": COUNT, "loss_scale": 8}
GROUP = {"groups": [{"match": "^b|/b/"}]}


class Change(NamedTuple):
    before: Any = ()
    after: Any = ()
    trained: tuple = ("ab", "ab")
    refused_by: tuple = ()


ALL = ("checkpoint", "checkpoint_in_graph", "saver", "keras_weights", "keras_checkpoint", "trainer")
CHANGES = {
    "nothing": Change(),
    "clipping": Change(after={"clip_norm": 1e9}, refused_by=("saver",)),
    "loss_scale": Change(after={"loss_scale": 64}),
    "average": Change(after={"moving_average": 0.5}, refused_by=("saver",)),
    "new_group": Change(after=GROUP),
    "no_more_group": Change(before=GROUP),
    "unfrozen": Change(trained=("a", "ab"), refused_by=("saver",)),
    "frozen": Change(trained=("ab", "a"), refused_by=("trainer",)),
    "other_frozen": Change(trained=("a", "b"), refused_by=("saver", "trainer")),
    "algorithm": Change(after={"optimizer": "other"}, refused_by=ALL),
}


def loss_of(weights):
    return sum(tf.reduce_sum(tf.square(weight - 0.25)) for weight in weights)


def new_weights():
    return {name: tf.Variable(value, name=name) for name, value in START.items()}


def update(function, weights, trained):
    return function.optimizer().minimize(lambda: loss_of(weights.values()), var_list=[weights[n] for n in trained])


def checkpoint(config, trained, calls, path, loads):
    function, weights = ipu_optim.from_config(config), new_weights()
    saved = tf.train.Checkpoint(**weights, optimizer=function)
    if loads:
        saved.read(path).expect_partial()
    for _ in calls:
        update(function, weights, trained)
    saved.write(path)
    return [weight.numpy() for weight in weights.values()]


def in_a_graph(by_saver):
    def run(config, trained, calls, path, loads):
        with tf.Graph().as_default(), v1.Session() as session:
            function, weights = ipu_optim.from_config(config), new_weights()
            saved = tf.train.Checkpoint(**weights, optimizer=function)
            status = saved.read(path) if loads and not by_saver else None
            op = update(function, weights, trained)
            if not loads:
                session.run(v1.global_variables_initializer())
            elif by_saver:
                v1.train.Saver().restore(session, path)
            else:
                status.expect_partial().run_restore_ops(session)
            for _ in calls:
                session.run(op)
            v1.train.Saver().save(session, path, write_meta_graph=False) if by_saver else saved.write(path)
            return session.run(list(weights.values()))

    return run


class Penalty(keras.layers.Layer):
    def build(self, shape):
        self.w = self.add_weight(name="w", shape=[2, 2], initializer=lambda *_, **__: tf.constant(START[self.name]))

    def call(self, x):
        return x + loss_of([self.w])


def in_keras(by_checkpoint):
    def run(config, trained, calls, path, loads):
        model = keras.Sequential([keras.Input([1]), Penalty(name="a"), Penalty(name="b")])
        for layer in model.layers:
            layer.trainable = layer.name in trained
        optimizer = ipu_optim.from_config(config).keras_optimizer()
        model.compile(optimizer, lambda _, output: tf.reduce_mean(output), run_eagerly=True)
        saved, path = tf.train.Checkpoint(model=model, optimizer=optimizer), path + ".weights.h5" * IS_KERAS_3
        if loads:
            saved.read(path).expect_partial() if by_checkpoint else model.load_weights(path)
        for _ in calls:
            model.train_on_batch(np.zeros([1, 1]), np.zeros([1, 1]))
        saved.write(path) if by_checkpoint else model.save_weights(path)
        return [layer.w.numpy() for layer in model.layers]

    return run


def trainer(config, trained, calls, path, loads):
    def task():
        weights = new_weights()
        return Task([lambda x: x + loss_of(weights.values()), tf.reduce_sum], np.zeros(8, np.float32), 1)

    config = {**config, "task": task, "var_list": f"^[{trained}]"}
    train(config, run_dir=path, steps=calls.stop // COUNT, quiet=True)
    return [stored(path)[f"weights/{name}"] for name in START]


FORMATS = dict(zip(ALL, [checkpoint, *map(in_a_graph, (False, True)), *map(in_keras, (False, True)), trainer]))


def is_refused(name, way, change):
    if way == "trainer" and name == "sgd":  # There is no state to drop.
        return change == "algorithm"
    return way in CHANGES[change].refused_by


def cases():
    """Each format with each change, while the optimizers take turns. The full checks have every combination."""
    names, pairs = [*registered.BUILT_IN, *registered.USERS], list(itertools.product(FORMATS, CHANGES))
    turns = itertools.product(names, pairs) if FULL else zip(itertools.cycle(names), pairs)
    return [(name, *pair) for name, pair in turns]


@pytest.mark.representatives(8)
@pytest.mark.parametrize(("factory", "way", "change"), cases(), indirect=["factory"])
def test_a_run_goes_on_as_an_unbroken_one_or_is_refused(factory, way, change, tmp_path, request):
    name, (before, after, trained, _) = factory(1).to_config()["optimizer"], CHANGES[change]
    first, second = ({"optimizer": name, **OPTIONS, **dict(each)} for each in (before, after))
    if change == "algorithm":
        second["optimizer"] = "lion" if name != "lion" else "adam"
    # A Saver does not see what a window holds of a weight that no longer trains.
    between_updates = way == "trainer" or (way, change) == ("saver", "frozen")
    stop = random.Random(request.node.name).choice([4, 8] if between_updates else [4, 5, 6, 7])
    path = str(tmp_path / "state")
    FORMATS[way](first, trained[0], range(stop), path, loads=False)
    if is_refused(name, way, change):
        with pytest.raises((RestoreError, TrainingError, ValueError, tf.errors.NotFoundError), match=r"fit|not found"):
            FORMATS[way](second, trained[1], range(stop, CALLS), path, loads=True)
        return
    function, weights = ipu_optim.from_config(first), new_weights()
    for call in range(CALLS):
        update(function, weights, trained[call >= stop])
    resumed = FORMATS[way](second, trained[1], range(stop, CALLS), path, loads=True)
    assert_allclose(resumed, [weight.numpy() for weight in weights.values()], rtol=1e-5, atol=1e-6)
