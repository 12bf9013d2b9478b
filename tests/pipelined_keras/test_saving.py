"""Stages and options in configs and saved models."""

import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import ipu_optim
from ipu_optim import IpuWarning
from ipu_optim._compat.keras import IS_KERAS_3, keras
from tests.keras_optimizer.networks import keras_2
from tests.pipelined_keras import models
from tests.pipelined_keras.models import QUIET, RATE, X, assert_weights, fit, ready, scope, stages_of, trained

CLASSES = {"Subclassed": models.Subclassed, "Scoped": models.Scoped}
WHOLE = "model.keras" if IS_KERAS_3 else "model"


def stages(model):
    return stages_of(model.get_pipeline_stage_assignment())


@pytest.mark.representatives(1)
@pytest.mark.parametrize(
    ("make", "name"),
    [
        *(
            (make, WHOLE)
            for make in (models.deferred, models.functional, models.nested, models.subclassed, models.Scoped)
        ),
        *((make, "model.h5") for make in (models.sequential, models.nested)),
    ],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_a_loaded_model_goes_on_training_in_its_stages(make, name, tmp_path):
    with scope(2):
        model = ready(make, count=8, reduction="mean")
        fit(model)
        model.save(str(tmp_path / name))
        loaded = keras.models.load_model(str(tmp_path / name), custom_objects=CLASSES, compile=False)
        assert stages(loaded) == stages(model)
        loaded.compile(keras.optimizers.SGD(RATE), "mse", steps_per_execution=8)
        fit(loaded)
    assert_weights(loaded, trained(8, epochs=2))


def test_a_factory_resumes_exactly(tmp_path):
    path = str(tmp_path / WHOLE)
    with scope(2):
        model = ready(models.sequential, ipu_optim.adam(RATE, loss_scale=64).keras_optimizer())
        fit(model)
        model.save(path)
        fit(model)
        loaded = keras.models.load_model(path)
        loaded.compile(loaded.optimizer, "mse", steps_per_execution=4)
        fit(loaded)
    assert_weights(loaded, model.get_weights(), atol=0)


@pytest.mark.parametrize("make", [models.functional, models.subclassed])
def test_outside_the_scope_it_loads_as_a_stock_model(make, tmp_path):
    with scope(2):
        ready(make).save(str(tmp_path / WHOLE))
    loaded = keras.models.load_model(str(tmp_path / WHOLE), custom_objects=CLASSES)
    assert not hasattr(loaded, "set_pipelining_options")
    assert_allclose(loaded.predict(X[:5], **QUIET), models.forward(models.START, X[:5])[2], atol=1e-6)


def test_a_config_has_the_keys_of_graphcores_keras():
    with scope(2):
        model = models.sequential()
        model.set_pipelining_options(4, [1, 0], True, "running_mean", gradient_accumulation_dtype=tf.float32)
        model.set_asynchronous_callbacks(True)
        model.set_infeed_queue_options(prefetch_depth=3)
        config = keras.models.model_from_json(model.to_json()).get_config()
    expected = {
        "pipeline_stage_assignment": [0, 0, 1],
        "pipelining_gradient_accumulation_steps_per_replica": 4,
        "pipelining_device_mapping": [1, 0],
        "pipelining_accumulate_outfeed": True,
        "gradient_accumulation_reduction_method": 2,
        "asynchronous_callbacks": True,
        "infeed_kwargs": {"prefetch_depth": 3},
    }
    assert {key: config[key] for key in expected} == expected


def test_the_calls_of_a_shared_layer_keep_their_stages():
    with scope(2):
        x, layer = keras.Input([4]), models.dense(1)
        layer(x)  # A call that is no part of the model, so that loading numbers the others anew.
        model = models.assign(keras.Model(x, layer(layer(layer(x)))), 0, 1, 2)
        assert stages(keras.Model.from_config(model.get_config())) == [0, 1, 2]


@keras_2
def test_a_subclass_with_a_config_of_its_own(tmp_path):
    class Own(models.Subclassed):
        def __init__(self, size):
            super().__init__()
            self.size = size

        def get_config(self):
            return {**(super().get_config() if self.size else {}), "size": self.size}

        @classmethod
        def from_config(cls, config):
            return cls(config["size"])

    with scope(2):
        model = Own(3)
        model.build((None, 3))
        assert stages(Own.from_config(models.assign(model, 0, 1, 1).get_config())) == [0, 1, 1]
        model.size = 0
        with pytest.warns(IpuWarning, match="leaves out its parent's config"):
            model.save(str(tmp_path / "model"))
