"""What Keras would otherwise do to a factory's optimizer in silence."""

import contextlib
import warnings

import pytest
import tensorflow as tf

from ipu_optim import ConfigWarning, adam, sgd
from ipu_optim._compat.keras import IS_KERAS_3
from tests.keras_optimizer.networks import X, Y, fit, keras_2, network


@contextlib.contextmanager
def messages():
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(each.message) for each in caught if each.category is ConfigWarning]


@pytest.mark.parametrize(("batches", "pending"), [(6, 2), (3, 3), (8, 0)])
def test_micro_batches_that_fit_leaves_pending(batches, pending):
    function = sgd(0.1, gradient_accumulation_count=4)
    with messages() as found:
        network(function.keras_optimizer()).fit(X[:batches], Y[:batches], batch_size=1, verbose=0)
    assert function.metrics["pending_micro_batches"].numpy() == pending
    assert [f"ended with {pending} of 4" in message for message in found] == [True] * bool(pending)


@pytest.mark.representatives(2)
@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}])
@pytest.mark.parametrize("source", ["arrays", "dataset"])
def test_a_short_last_batch(source, options):
    model = network(sgd(0.1, gradient_accumulation_count=2).keras_optimizer(), **options)
    for size, warned in (5, ["Batches of 1 to 5"]), (4, []):
        data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(size)
        with messages() as found:
            fit(model, batch_size=size) if source == "arrays" else model.fit(data, verbose=0)
        assert [message[:17] for message in found] == warned


def test_a_short_batch_matters_only_in_a_mean_of_several():
    with messages() as found:
        fit(network(sgd(0.1).keras_optimizer()), batch_size=5)
    assert found == []


def test_gradient_transformers():
    optimizer = sgd(0.1).keras_optimizer()
    optimizer.gradient_transformers = [lambda pairs: pairs]
    with pytest.warns(ConfigWarning, match="gradient_transformers are not applied.*clip_norm"):
        fit(network(optimizer))


@pytest.mark.representatives(2)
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
