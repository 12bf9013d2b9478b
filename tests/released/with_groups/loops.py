"""Hand-written loops that store through `tf.train.Checkpoint` or a `Saver`."""

import contextlib

import numpy as np
import tensorflow as tf

import ipu_optim
from tests.released.programs import numbers

v1 = tf.compat.v1
GRADIENTS = np.float32(np.random.RandomState(0).randint(-4, 5, (16, 2, 3))) / 4
COSINE = {"schedule": "cosine", "initial": 0.05, "decay_steps": 10}


class Loop:
    """`before` and `after` list the calls on either side of the checkpoint, each as the weights that it trains."""

    def __init__(self, saver, name, before="ab ab ab", after="ab ab ab", dtype="float32", overflow_at=None, **options):
        self.saver, self.name, self.dtype, self.options = saver, name, dtype, {"learning_rate": COSINE, **options}
        gradients = GRADIENTS.copy()
        if overflow_at is not None:
            gradients[overflow_at] = np.inf
        self.calls = list(zip([*before.split(), *after.split()], gradients))
        self.stored_after = len(before.split())

    def store(self, path):
        path.mkdir()
        self.run(self.calls[: self.stored_after], save_to=str(path / "state"))

    def go_on(self, path):
        return self.run(self.calls[self.stored_after :], restore_from=str(path / "state"))

    def run(self, calls, restore_from=None, save_to=None):
        if self.name == "stock_momentum":
            ipu_optim.register(self.name)(lambda learning_rate: v1.train.MomentumOptimizer(learning_rate, 0.5))
        with tf.Graph().as_default() if self.saver else contextlib.nullcontext():
            start = {"a": [[1, -1, 0.5], [0.25, 2, -0.5]], "b": [0.5, -0.25, 1]}
            weights = {name: tf.Variable(value, dtype=self.dtype, name=name) for name, value in start.items()}
            function = ipu_optim.get(self.name)(**self.options)
            run = self._in_session if self.saver else self._eagerly
            return run(function, weights, calls, restore_from, save_to)

    def _minimize(self, function, gradient, weights):
        def loss():
            return sum(tf.reduce_sum(tf.cast(w, tf.float32) * gradient[: w.shape.rank]) for w in weights)

        outputs = {"weight": tf.abs(gradient[0, 0]) + 1} if "outputs" in self.options else {}
        return function.optimizer(**outputs).minimize(loss, var_list=weights)

    def _eagerly(self, function, weights, calls, restore_from, save_to):
        checkpoint = tf.train.Checkpoint(**weights, optimizer=function)
        status = restore_from and checkpoint.read(restore_from)
        for names, gradient in calls:
            self._minimize(function, gradient, [weights[name] for name in names])
        if save_to:
            checkpoint.write(save_to)
        if status:
            status.assert_consumed()
        return self._results(function, weights, lambda variables: [v.numpy() for v in variables])

    def _in_session(self, function, weights, calls, restore_from, save_to):
        fed = v1.placeholder(tf.float32, [2, 3])
        kinds = dict.fromkeys(names for names, _ in self.calls)
        updates = {names: self._minimize(function, fed, [weights[name] for name in names]) for names in kinds}
        saver = v1.train.Saver()
        with v1.Session() as session:
            if restore_from:
                saver.restore(session, restore_from)
            else:
                session.run(v1.global_variables_initializer())
            for names, gradient in calls:
                session.run(updates[names], {fed: gradient})
            if save_to:
                saver.save(session, save_to, write_meta_graph=False, write_state=False)
            return self._results(function, weights, session.run)

    def _results(self, function, weights, read):
        metrics = [function.metrics[name] for name in ("applied_steps", "skipped_steps", "loss_scale")]
        found = read([*weights.values(), *metrics])
        if self.name == "schedule_free_adamw" or "moving_average" in self.options:
            with function.averaged_weights():
                found += read(list(weights.values()))
        return numbers(*found)


FALLING = {"schedule": "cosine", "initial": 0.9, "decay_steps": 10, "minimum": 0.5}
TWO_MODELS = {"before": "a b a a a b", "after": "b a b a b b", "gradient_accumulation_count": 3}
EXACT = {"learning_rate": 0.25, "dtype": "float16", "after": "ab ab"}
"""float16 holds every value of such a run exactly, so a float32 copy of the weights would change no number."""
CASES = {
    "groups": {
        "name": "adamw",
        "beta1": FALLING,
        "weight_decay": 0.1,
        "moving_average": 0.5,
        "groups": [{"name": "second", "match": "^b", "start_step": 1, "learning_rate_scale": 0.5}],
    },
    "groups_of_two_algorithms": {
        "name": "lion",
        "groups": [{"match": "^a", "optimizer": "muon"}, {"match": "^b", "optimizer": "nadam", "start_step": 4}],
    },
    "late_weight": {"name": "adam", "before": "a a a ab ab"},
    "second_window": {"name": "adam", "loss_scale": {"initial": 8, "growth_interval": 1}, **TWO_MODELS},
    "second_window_weighted": {"name": "sgdm", "outputs": ("loss", "weight"), "loss_scale": 64, **TWO_MODELS},
    "float16_accumulators": {
        "name": "adam",
        "before": "ab ab ab ab ab ab",
        "after": "ab ab",
        "dtype": "float16",
        "master_weights": True,
        "gradient_dtype": "float16",
        "gradient_accumulation_count": 4,
        "loss_scale": 16,
    },
    "float16_without_master": {"name": "sgdm", "momentum": 0.5, **EXACT},
    "float16_without_master_stock": {"name": "stock_momentum", **EXACT},
    "auto_scale": {
        "name": "adam",
        "before": "ab ab ab ab ab",
        "after": "ab ab ab ab ab ab",
        "overflow_at": 3,
        "loss_scale": {"mode": "auto", "growth_interval": 2, "overflow_wait": 3},
    },
    "schedule_free": {"name": "schedule_free_adamw", "learning_rate": 0.05, "warmup_steps": 2, "weight_decay": 0.1},
    "factored": {"name": "adafactor", "min_dim_size_to_factor": 2, "momentum": 0.5},
}
PROGRAMS = {
    f"{case}.{kind}": Loop(kind == "saver", **settings)
    for case, settings in CASES.items()
    for kind in ("checkpoint", "saver")
}
