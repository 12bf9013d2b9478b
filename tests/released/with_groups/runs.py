"""Run folders, and a study."""

import json
import shutil

import numpy as np
import tensorflow as tf

from ipu_optim.training import Task, train, tune
from tests.released.programs import numbers

X = np.float32(np.random.RandomState(0).randn(40, 3))
Y = X @ np.float32([[1], [-2], [0.5]])


def _task(first, second):
    stages = [lambda x, y: (first(x), y), lambda h, y: tf.reduce_mean(tf.square(second(h) - y))]
    return Task(stages, (X[:32], Y[:32]), 2, (X[32:], Y[32:]), shuffle_buffer=0)


def matrices(dtype="float32"):
    start = np.random.RandomState(1).randn(3, 4) / 2
    a, b = tf.Variable(start[:, :3], dtype=dtype, name="a"), tf.Variable(start[:, 3:], dtype=dtype, name="b")
    return _task(lambda x: x @ tf.cast(a, tf.float32), lambda h: h @ tf.cast(b, tf.float32))


def nested_layers():
    """Keras 2 and 3 name the weights of a layer inside a layer differently."""

    class Block(tf.keras.layers.Layer):
        def __init__(self, name):
            super().__init__(name=name)
            self.norm = tf.keras.layers.LayerNormalization(name="norm")
            self.dense = tf.keras.layers.Dense(3, kernel_initializer="identity", name="dense")

        def call(self, x):
            return self.dense(self.norm(x))

    return _task(Block("block"), tf.keras.layers.Dense(1, kernel_initializer="ones", name="head"))


def _config(task, trainer, **options):
    name, _, dtype = task.partition(" ")
    section = {"name": f"{__name__}:{name}", **({"dtype": dtype} if dtype else {})}
    return {"optimizer": "adam", "learning_rate": 0.05, **options, "task": section, "trainer": trainer}


def _remove_names_of_the_machine(folder):
    for each in [*folder.rglob("best.yaml"), *folder.rglob("output.txt"), *folder.rglob(".lock")]:
        each.unlink()
    for each in list(folder.rglob("events")):
        shutil.rmtree(each)


class Run:
    """An epoch has four steps. The run is stopped after step 6, and goes on to step 12."""

    def __init__(self, task, trainer=(), at_first=None, **options):
        trainer = {"epochs": 3, "validation_interval": 2, "max_to_keep": 1, **dict(trainer)}
        self.config, self.at_first = _config(task, trainer, **options), at_first

    def store(self, path):
        if self.at_first:
            self._train(path, {**self.config, **self.at_first}, stop_at=2)
        self._train(path, self.config, stop_at=6)
        _remove_names_of_the_machine(path)

    def go_on(self, path):
        result = self._train(path, self.config)
        entries = map(json.loads, (path / "log.jsonl").read_text().splitlines())
        scores = [entry["loss"] for entry in entries if entry["kind"] == "validation"]
        return numbers(result.step, result.best_step, result.best_score, scores)

    def _train(self, path, config, stop_at=None):
        return train(config, run_dir=path, quiet=True, on_validation=lambda step, scores: step == stop_at)


class Study:
    """Two trials are stored, and a third follows. The best one then trains for longer."""

    def store(self, path):
        self._tune(path, trials=2)
        _remove_names_of_the_machine(path)

    def go_on(self, path):
        import optuna

        best = self._tune(path, trials=3)
        trials = optuna.load_study(study_name="ipu-optim", storage=f"sqlite:///{path / 'study.db'}").trials
        longer = train(best.config, run_dir=best.run_dir, steps=8, quiet=True)
        rows = [[t.params["groups.late.learning_rate_scale"], t.params["clip_norm"], t.value] for t in trials]
        return numbers(*rows, best.score, longer.best_score)

    def _tune(self, path, trials):
        groups = [{"name": "late", "match": "^b", "start_step": 2}]
        space = {"groups.late.learning_rate_scale": {"low": 0.1, "high": 2}, "clip_norm": [0.5, 1, 2]}
        config = _config("matrices", {"train_steps": 4, "max_to_keep": 1}, groups=groups)
        return tune(
            {**config, "tune": {"space": space, "sampler": "random", "trials": trials}}, run_dir=path, quiet=True
        )


PORTABLE = {
    "run_with_groups": Run(
        "matrices",
        learning_rate={"schedule": "cosine", "initial": 0.1},
        loss_scale="auto",
        moving_average=0.5,
        groups=[
            {"name": "late", "match": "^a", "start_step": 3, "optimizer": "adafactor", "min_dim_size_to_factor": 2}
        ],
    ),
    "run_with_a_late_weight": Run("matrices", {"newbob": {"threshold": -0.25}}, at_first={"var_list": "^b"}),
    "run_schedule_free": Run("matrices", optimizer="schedule_free_adamw", warmup_steps=2),
    "run_float16_without_master": Run("matrices float16", master_weights=False, gradient_dtype="float16"),
}
OWN = {"run_of_nested_layers": Run("nested_layers"), "study": Study()}
