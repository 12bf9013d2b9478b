"""Keras models, each in every format that holds an optimizer's state."""

import contextlib
import importlib
import pickle

import numpy as np
import tensorflow as tf

import ipu_optim
from ipu_optim import ipu
from ipu_optim._compat.keras import IS_KERAS_3, keras
from tests.keras_optimizer.networks import LastTrained
from tests.released.programs import numbers
from tests.released.with_groups.loops import COSINE

X = np.float32(np.random.RandomState(0).randint(-2, 3, (16, 3))) / 2
Y = np.float32(np.random.RandomState(1).randn(16, 2))


class Model:
    """Two dense layers. The stored model has trained on four batches, and goes on for eight."""

    def __init__(self, name, **options):
        self.name, self.options = name, {"learning_rate": COSINE, **options}

    def scope(self):
        return contextlib.nullcontext()

    def build(self):
        model = self._layers()
        self.compile(model, ipu_optim.get(self.name)(**self.options).keras_optimizer())
        return model

    def _layers(self):
        layers = [keras.layers.Dense(3, "tanh", name="body"), keras.layers.Dense(2, name="head")]
        model = keras.Sequential([keras.Input([3]), *layers])
        model.set_weights([np.random.RandomState(2).randn(*w.shape) / 3 for w in model.weights])
        return model

    def compile(self, model, optimizer):
        model.compile(optimizer, "mse")

    def fit(self, model, **options):
        model.fit(X, Y, batch_size=4, shuffle=False, verbose=0, **options)

    def trained(self):
        model = self.build()
        self.fit(model)
        return model

    def go_on(self, model):
        last = LastTrained()
        self.fit(model, epochs=2, callbacks=[last])
        function = model.optimizer.optimizer_function
        found = [last.weights, model.optimizer.iterations, function.metrics["loss_scale"]]
        if self.name == "schedule_free_adamw":
            with function.averaged_weights():
                found += model.get_weights()
        return numbers(*found)


class Frozen(Model):
    """The weights that train are not the model's first."""

    def _layers(self):
        model = super()._layers()
        model.layers[0].trainable = False
        return model


class Unfrozen(Model):
    """The first layer joins after an epoch."""

    def trained(self):
        model = Frozen(self.name, **self.options).trained()
        model.layers[0].trainable = True
        self.compile(model, model.optimizer)
        self.fit(model)
        return model


class Float16(Model):
    """float16 holds every value of this run exactly, so a float32 copy of the weights would change no number."""

    def _layers(self):
        layer = keras.layers.Dense(1, kernel_initializer="ones", dtype="float16", name="only")
        return keras.Sequential([keras.Input([3]), layer])

    def compile(self, model, optimizer):
        model.compile(optimizer, "mae")

    def fit(self, model, **options):
        model.fit(X[:4], np.full([4, 1], 100, np.float32), batch_size=2, shuffle=False, verbose=0, **options)


class Pipelined(Model):
    @contextlib.contextmanager
    def scope(self):
        config = ipu.config.IPUConfig()
        config.auto_select_ipus = 2
        config.configure_ipu_system()
        with ipu.ipu_strategy.IPUStrategy().scope():
            yield

    def _layers(self):
        model = super()._layers()
        model.set_pipeline_stage_assignment([0, 1])
        model.set_pipelining_options(4, gradient_accumulation_reduction_method="running_mean")
        return model

    def compile(self, model, optimizer):
        model.compile(optimizer, "mse", steps_per_execution=4)

    def go_on(self, model):
        self.compile(model, model.optimizer)  # Keras does not store steps_per_execution.
        stages = [each.pipeline_stage for each in model.get_pipeline_stage_assignment()]
        return [*stages, *super().go_on(model)]


MODELS = {
    "groups": Model(  # It is stored inside a window.
        "adamw",
        weight_decay=0.1,
        loss_scale={"mode": "auto", "growth_interval": 2},
        gradient_dtype="float16",
        gradient_accumulation_count=3,
        groups=[
            {"name": "factored", "match": "body/kernel", "optimizer": "adafactor", "min_dim_size_to_factor": 2},
            {"match": "bias", "start_step": 2},
        ],
    ),
    "schedule_free": Model("schedule_free_adamw", learning_rate=0.05, warmup_steps=2),
    "frozen": Frozen("adam"),
    "late_weights": Unfrozen("adam"),
    "float16_without_master": Float16("sgdm", learning_rate=0.5, momentum=0.5),
    "pipelined": Pipelined("adam", loss_scale=64),
}


def _load_weights(model, path):
    model.load_weights(str(path))
    return model


def _checkpoint(model):
    return tf.train.Checkpoint(model=model, optimizer=model.optimizer)


def _read_checkpoint(model, path):
    _checkpoint(model).read(str(path / "state"))
    return model


_WHOLE = (lambda model, path: model.save(str(path)), lambda build, path: keras.models.load_model(str(path)))
_OF_KERAS_2 = {
    "saved_model": _WHOLE,
    "weights": (
        lambda model, path: model.save_weights(str(path / "state")),
        lambda build, path: _load_weights(build(), path / "state"),
    ),
}
_OF_KERAS_3 = {
    "keras": _WHOLE,
    "weights.h5": (lambda model, path: model.save_weights(str(path)), lambda build, path: _load_weights(build(), path)),
    "pickle": (
        lambda model, path: path.write_bytes(pickle.dumps(model)),
        lambda build, path: pickle.loads(path.read_bytes()),
    ),
}
FORMATS = {
    "h5": _WHOLE,
    "checkpoint": (
        lambda model, path: _checkpoint(model).write(str(path / "state")),
        lambda build, path: _read_checkpoint(build(), path),
    ),
    **(_OF_KERAS_3 if IS_KERAS_3 else _OF_KERAS_2),
}
"""How to save a model, and how to load one. A format that holds no model is given a function that builds it."""


class Stored:
    def __init__(self, model, save, load):
        self.model, self.save, self.load = model, save, load

    def store(self, path):
        with self.model.scope():
            self.save(self.model.trained(), path)

    def go_on(self, path):
        importlib.import_module("ipu_optim.keras")
        with self.model.scope():
            return self.model.go_on(self.load(self.model.build, path))


PROGRAMS = {
    f"keras_{name}.{suffix}": Stored(model, *FORMATS[suffix]) for name, model in MODELS.items() for suffix in FORMATS
}
