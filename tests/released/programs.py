"""The programs behind `format-1`: what version 0.1 stored, and how each goes on from it."""

import importlib
import pickle
import shutil

import numpy as np
import tensorflow as tf

import ipu_optim
from tests.keras_optimizer.networks import COSINE, IS_KERAS_3, fit, flat, keras, network, trained
from tests.training import tasks

v1 = tf.compat.v1
GRADIENTS = np.float32([[1, -2], [3, 1], [-1, 2], [2, 2], [1, 3], [1, np.inf], [-3, 1], [2, -1], [1, 1], [4, 2]]) / 4
BEFORE = 3
"""How many micro-batches are trained on before storing, which is inside a window."""
OPTIONS = {
    "learning_rate": COSINE,
    "loss_scale": {"initial": 8, "growth_interval": 2},
    "gradient_accumulation_count": 2,
    "master_weights": True,
    "moving_average": 0.5,
}


def numbers(*values):
    return np.hstack([np.float64(value).ravel() for value in values]).tolist()


class Pickled:
    def __init__(self, make):
        self.make = make

    def store(self, path):
        path.write_bytes(pickle.dumps(self.make(), protocol=4))

    def go_on(self, path):
        function, weight = pickle.loads(path.read_bytes()), tf.Variable([1.0, -1.0])
        assert function == self.make()
        for gradient in GRADIENTS:
            function.optimizer().minimize(lambda gradient=gradient: tf.reduce_sum(gradient * weight))
        return numbers(weight.numpy())


class Loop:
    """Two weights, in eager mode or in a session."""

    def __init__(self, name, saver=False, widens=False, **options):
        self.name, self.saver, self.widens, self.options = name, saver, widens, options

    def store(self, path):
        path.mkdir()
        self._run(str(path / "state"), storing=True)

    def go_on(self, path):
        return self._run(str(path / "state"), storing=False)

    def _run(self, prefix, storing):
        if self.name == "stock_adam":
            ipu_optim.register(self.name)(lambda learning_rate: v1.train.AdamOptimizer(learning_rate))
        function = ipu_optim.get(self.name)(**{**OPTIONS, **self.options})
        if not self.saver:
            return self._eagerly(function, prefix, storing)
        with tf.Graph().as_default(), v1.Session() as session:
            return self._in_session(function, prefix, storing, session)

    def _weights(self):
        return [tf.Variable(np.float16([1, -1]), name="a"), tf.Variable(np.float32([2, 3]), name="b")]

    def _minimize(self, function, gradient, weights):
        outputs = {"weight": tf.abs(gradient[0]) + 1} if "outputs" in self.options else {}
        return function.optimizer(**outputs).minimize(
            lambda: sum(tf.reduce_sum(gradient * tf.cast(w, tf.float32)) for w in weights), var_list=weights
        )

    def _eagerly(self, function, prefix, storing):
        weights = self._weights()
        checkpoint = tf.train.Checkpoint(weights=weights, optimizer=function)
        status = None if storing else checkpoint.read(prefix)
        for gradient in GRADIENTS[:BEFORE] if storing else GRADIENTS[BEFORE:]:
            self._minimize(function, gradient, weights)
        if storing:
            return checkpoint.write(prefix)
        status.assert_consumed()
        return numbers(*(v.numpy() for v in self._results(function, weights)))

    def _in_session(self, function, prefix, storing, session):
        weights, gradient = self._weights(), v1.placeholder(tf.float32, [2])
        narrow = self._minimize(function, gradient, weights[:1]) if self.widens else None
        train, saver = self._minimize(function, gradient, weights), v1.train.Saver()
        if storing:
            session.run(v1.global_variables_initializer())
            for value in GRADIENTS[:2] if self.widens else ():
                session.run(narrow, {gradient: value})
        else:
            saver.restore(session, prefix)
        for value in GRADIENTS[:BEFORE] if storing else GRADIENTS[BEFORE:]:
            session.run(train, {gradient: value})
        if storing:
            return saver.save(session, prefix, write_meta_graph=False, write_state=False)
        return numbers(*session.run(self._results(function, weights)))

    def _results(self, function, weights):
        names = ["applied_steps", "skipped_steps", "loss_scale", "learning_rate"]
        return [*weights, *(function.get_slot(w, "average") for w in weights), *map(function.metrics.get, names)]


class KerasModel:
    """After one epoch of four batches, it is inside a window of three."""

    def __init__(self, save, load):
        self.save, self.load = save, load

    def store(self, path):
        model = compiled()
        fit(model)
        self.save(model, path)

    def go_on(self, path):
        importlib.import_module("ipu_optim.keras")
        model = self.load(path)
        weights, function = trained(model, epochs=2), model.optimizer.optimizer_function
        with function.averaged_weights():
            return numbers(weights, flat(model), model.optimizer.iterations, function.metrics["loss_scale"])


def compiled():
    options = {**OPTIONS, "gradient_accumulation_count": 3, "state_dtype": {"m": "float16"}}
    return network(ipu_optim.adam(**options).keras_optimizer())


def with_weights(path):
    model = compiled()
    model.load_weights(str(path))
    return model


def save_weights_in(model, folder):
    folder.mkdir()
    model.save_weights(str(folder / "state"))


def from_checkpoint(folder):
    model = compiled()
    tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(str(folder / "state"))
    return model


class Study:
    """Two trials are stored, and a third follows."""

    def store(self, path):
        self._tune(path, trials=2)
        for each in [path / "best.yaml", *path.glob("trials/*/output.txt"), *path.glob("trials/*/.lock")]:
            each.unlink()  # These name the machine and its folders.
        for each in path.glob("trials/*/events"):
            shutil.rmtree(each)

    def go_on(self, path):
        import optuna

        best = self._tune(path, trials=3)
        trials = optuna.load_study(study_name="ipu-optim", storage=f"sqlite:///{path / 'study.db'}").trials
        longer = ipu_optim.training.train(best.config, run_dir=best.run_dir, steps=8, quiet=True)
        return numbers(*([t.params["learning_rate"], t.value] for t in trials), best.score, longer.best_score)

    def _tune(self, path, trials):
        space = {"learning_rate": {"low": 1e-3, "high": 0.1, "log": True}}
        config = tasks.config({"shuffle": "no"}, {"train_steps": 4, "max_to_keep": 1})
        config["tune"] = {"space": space, "sampler": "random", "trials": trials}
        return ipu_optim.training.tune(config, run_dir=path, quiet=True)


_WHOLE = KerasModel(lambda model, path: model.save(str(path)), lambda path: keras.models.load_model(str(path)))
PORTABLE = {
    "built_in.pickle": Pickled(lambda: ipu_optim.lamb(**OPTIONS, weight_decay=0.1, beta1=0.8)),
    "users.pickle": Pickled(
        lambda: importlib.import_module("tests.released.users_optimizer").signum(**OPTIONS, momentum=0.5)
    ),
    "checkpoint": Loop("adam"),
    "checkpoint_stock": Loop("stock_adam"),
    "checkpoint_weighted": Loop("sgdm", outputs=("loss", "weight"), loss_scale=64, skip_nonfinite=True),
    "saver": Loop("adam", saver=True),
    "saver_weighted": Loop("sgdm", saver=True, outputs=("loss", "weight"), loss_scale=64, skip_nonfinite=True),
    "saver_widened": Loop("adam", saver=True, widens=True),
}
"""What any environment can open, wherever it was written."""
KERAS_2 = {
    "model.h5": _WHOLE,
    "saved_model": _WHOLE,
    "keras_weights": KerasModel(save_weights_in, lambda folder: with_weights(folder / "state")),
}
KERAS_3 = {
    "model.h5": _WHOLE,
    "model.keras": _WHOLE,
    "model.weights.h5": KerasModel(lambda model, path: model.save_weights(str(path)), with_weights),
    "model.pickle": KerasModel(
        lambda model, path: path.write_bytes(pickle.dumps(model)), lambda path: pickle.loads(path.read_bytes())
    ),
}
OWN = {
    **(KERAS_3 if IS_KERAS_3 else KERAS_2),
    "keras_checkpoint": KerasModel(
        lambda model, path: tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(str(path / "state")),
        from_checkpoint,
    ),
    "study": Study(),
}
"""What depends on the versions of Keras and Optuna that wrote it."""
