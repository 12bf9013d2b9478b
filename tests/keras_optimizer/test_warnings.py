"""What Keras would otherwise do to a factory's optimizer in silence."""

import contextlib
import warnings

import pytest
import tensorflow as tf

from ipu_optim import ConfigWarning, adam
from ipu_optim._compat.keras import IS_KERAS_3
from tests.keras_optimizer.networks import fit, keras_2, network


@contextlib.contextmanager
def messages():
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(each.message) for each in caught if each.category is ConfigWarning]


@pytest.mark.representatives(1)
@pytest.mark.parametrize("way", ["save_weights", "checkpoint"])
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_a_saved_rate_that_replaces_the_factorys(way, rate, tmp_path):
    first, second = (network(adam(each).keras_optimizer()) for each in (0.1, rate))
    fit(first)
    path = str(tmp_path / ("model.weights.h5" if IS_KERAS_3 else "weights"))
    with messages() as found:
        if way == "save_weights":
            first.save_weights(path)
            second.load_weights(path)
        else:
            saving, loading = (tf.train.Checkpoint(model=m, optimizer=m.optimizer) for m in (first, second))
            loading.read(saving.write(path))
        fit(second)
    assert ["rate, 0.1, replaces the factory's 0.5" in message for message in found] == [True] * (rate != 0.1)
    assert float(second.optimizer.learning_rate.numpy()) == pytest.approx(0.1)


@keras_2
def test_weights_in_hdf5_on_keras_2(tmp_path):
    model = network(adam(0.1).keras_optimizer())
    fit(model)
    for name, warned in ("model.weights.h5", 1), ("weights", 0):
        with messages() as found:
            model.save_weights(str(tmp_path / name))
        assert ["leaves the optimizer's state out" in message for message in found] == [True] * warned
