"""A task small enough to train in NumPy too, with switches for what can go wrong."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import tensorflow as tf

from ipu_optim import ipu
from ipu_optim.training import Task, train

NAME = f"{__file__}:regression"

_random = np.random.RandomState(0)
X = _random.normal(size=(72, 3)).astype(np.float32)
Y = (X @ [[1.0], [-2.0], [0.5]]).astype(np.float32)
FIRST = _random.normal(size=(3, 8)).astype(np.float32) / 2
SECOND = _random.normal(size=(8, 1)).astype(np.float32) / 2
TRAINING, BATCH = 50, 2
"""The other 22 examples are for validation: 11 micro-batches, which no number of replicas divides."""


def regression(width: int = 4, dropout: float = 0.0, shuffle="trainer", nan_at=None, ballast: int = 0, crash=None):
    """Two matrices and a squared error."""
    if crash == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    first, second = tf.Variable(FIRST[:, :width], name="first"), tf.Variable(SECOND[:width], name="second")
    unused = tf.Variable(np.arange(ballast + 1, dtype=np.float32), trainable=False, name="ballast")
    x = X.copy()
    if nan_at is not None:
        x[nan_at] = np.nan
    data = tf.data.Dataset.from_tensor_slices((x[:TRAINING], Y[:TRAINING]))

    def hidden(x, y, training, seed):
        h = x @ first + (tf.gather(unused, 0) if ballast else 0.0)
        return (ipu.rand_ops.dropout(h, dropout, seed=seed) if dropout and training else h), y

    def loss(h, y):
        error = h @ second - y
        return tf.square(error), tf.abs(error) < 0.5

    return Task(
        [hidden, loss],
        data.shuffle(TRAINING) if shuffle == "task" else data,
        BATCH,
        (x[TRAINING:], Y[TRAINING:]),
        ("loss", "close"),
        shuffle_buffer=None if shuffle == "trainer" else 0,
    )


def config(task=None, trainer=None, **options):
    return {
        "optimizer": "adam",
        "learning_rate": 0.01,
        **options,
        "task": {"name": NAME, **(task or {})} if isinstance(task or {}, dict) else task,
        "trainer": trainer or {},
    }


def everything(**trainer):
    """A config in which every kind of state matters to the weights."""
    return config(
        {"dropout": 0.25},
        {"validation_interval": 4, "newbob": {"decay": 0.8, "threshold": -0.1, "minimum": 0.002}, **trainer},
        warmup_steps=6,
        loss_scale={"initial": 2.0**10, "growth_interval": 5},
        moving_average=0.9,
    )


def run(folder, steps, *args, **kwargs):
    return train(config(*args, **kwargs), run_dir=folder, steps=steps, quiet=True)


def write(config, folder):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(config))
    return path


def log(folder, kind):
    entries = map(json.loads, (Path(folder) / "log.jsonl").read_text().splitlines())
    return [entry for entry in entries if entry["kind"] == kind]


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in Path(folder).glob("checkpoints/step-????????"))


def stored(folder, step=None):
    """Read a checkpoint's numbers with TensorFlow's own reader."""
    step = step or saved_steps(folder)[-1]
    reader = tf.train.load_checkpoint(f"{folder}/checkpoints/step-{step:08d}/state")
    return {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map() if key != "trainer/record"}


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    assert [key for key in expected if np.asarray(actual[key]).tobytes() != np.asarray(expected[key]).tobytes()] == []


def numpy_adam(rates, examples_per_step=4 * BATCH):
    """Train `regression` without shuffling. Returns the weights, and each step's loss."""
    weights = [FIRST[:, :4].astype(float), SECOND[:4].astype(float)]
    m, v, losses = [0, 0], [0, 0], []
    for t, rate in enumerate(rates, 1):
        rows = np.arange((t - 1) * examples_per_step, t * examples_per_step) % TRAINING
        hidden = X[rows] @ weights[0]
        error = hidden @ weights[1] - Y[rows]
        losses.append(np.mean(error**2))
        slope = 2 * error / len(rows)
        for i, g in enumerate([X[rows].T @ slope @ weights[1].T, hidden.T @ slope]):
            m[i], v[i] = 0.9 * m[i] + 0.1 * g, 0.999 * v[i] + 0.001 * g**2
            weights[i] = weights[i] - rate * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m[i] / (np.sqrt(v[i]) + 1e-8)
    return dict(zip(["first", "second"], weights)), losses


def assert_close(actual, expected, tolerance=1e-5):
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=tolerance, err_msg=name)
