"""What Keras would otherwise do to a factory's optimizer in silence."""

import contextlib
import warnings

from ipu_optim import ConfigWarning, adam
from tests.keras_optimizer.networks import fit, keras_2, network


@contextlib.contextmanager
def messages():
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(each.message) for each in caught if each.category is ConfigWarning]


@keras_2
def test_weights_in_hdf5_on_keras_2(tmp_path):
    model = network(adam(0.1).keras_optimizer())
    fit(model)
    for name, warned in ("model.h5", 1), ("weights", 0):
        with messages() as found:
            model.save_weights(str(tmp_path / name))
        assert ["leaves the optimizer's state out" in message for message in found] == [True] * warned
