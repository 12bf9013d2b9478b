"""Data, steps, metrics and callbacks."""

import threading

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from ipu_optim._compat.keras import keras
from tests.keras_optimizer.networks import keras_3
from tests.pipelined_keras import models
from tests.pipelined_keras.models import QUIET, START, X, Y, assert_weights, error, fit, ready, scope, trained

DATASET = tf.data.Dataset.from_tensor_slices((X, Y))
BATCHES = DATASET.batch(models.BATCH, drop_remainder=True)
OF_REPLICA = [np.arange(len(X)) // models.BATCH % 2 == replica for replica in range(2)]


class Recorder(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.calls, self.threads = [], set()

    def on_train_batch_begin(self, batch, logs=None):
        self.calls.append(batch)

    def on_train_batch_end(self, batch, logs=None):
        self.calls.append(batch)
        self.threads.add(threading.current_thread())
        assert logs["loss"] > 0


def test_callbacks_fire_once_for_each_execution():
    recorder = Recorder()
    with scope(4):
        fit(ready(models.sequential), callbacks=[recorder])
    assert (recorder.calls, recorder.params["steps"]) == ([0, 3, 4, 7], 8)


@pytest.mark.representatives(1)
@pytest.mark.parametrize(("make", "ipus"), [(models.plain, 2), (models.sequential, 4)])
def test_asynchronous_callbacks_fire_on_a_thread_for_each_step_and_replica(make, ipus):
    recorder, seen = Recorder(), []
    collect = keras.callbacks.LambdaCallback()
    collect.on_predict_batch_end = lambda batch, logs: seen.append(np.array(logs["outputs"]))
    with scope(ipus):
        model = ready(make)
        model.set_asynchronous_callbacks(True)
        predicted = model.predict(X, callbacks=[collect], **QUIET)
        fit(model, callbacks=[recorder])
    assert sorted(recorder.calls) == np.repeat(range(8), 4).tolist()
    assert threading.current_thread() not in recorder.threads
    assert_allclose(predicted, models.forward(START, X)[2], atol=1e-6)
    assert sorted(each.tolist() for each in seen) == sorted(predicted.reshape(16, 2, 2).tolist())
    assert_weights(model, trained(8, multiple=8))


def test_an_error_in_an_asynchronous_callback_reaches_the_caller():
    with scope(1), pytest.raises(ZeroDivisionError):
        model = ready(models.plain)
        model.set_asynchronous_callbacks(True)
        failing = keras.callbacks.LambdaCallback()
        failing.on_train_batch_begin = lambda *_, **__: 1 / 0
        fit(model, callbacks=[failing])


def test_metrics_cover_every_micro_batch_and_validation_runs_through_the_pipeline():
    with scope(2):
        model = ready(models.functional, keras.optimizers.SGD(0.0), metrics=["mae"])
        history = fit(model, epochs=2, validation_split=0.25)
        absolute = np.abs(models.forward(START, X)[2] - Y)
        assert_allclose(model.evaluate(BATCHES, verbose=0), [error(START), absolute.mean()], rtol=1e-5)
    assert_allclose(history["loss"], [error(START, slice(24))] * 2, rtol=1e-5)
    assert_allclose(history["val_mae"], [absolute[24:].mean()] * 2, rtol=1e-5)
    assert type(history["loss"][0]) is float


@pytest.mark.representatives(2)
@pytest.mark.parametrize(("method", "combine"), [("NONE", lambda x: x[1]), ("sum", sum), ("MEAN", np.mean)])
def test_each_replica_has_its_own_metrics(method, combine):
    with scope(2):
        model = ready(models.plain)
        model.set_replication_options(method)
        assert_allclose(model.evaluate(X, Y, **QUIET), combine([error(START, rows) for rows in OF_REPLICA]), rtol=1e-5)


def test_a_reset_reaches_a_replica_even_if_the_first_has_counted_nothing():
    labels = np.float32(np.repeat(OF_REPLICA[1][:, None], 2, axis=1))
    with scope(2):
        model = ready(models.plain, metrics=[keras.metrics.FalseNegatives(thresholds=1.0)])
        model.add(keras.layers.Activation("sigmoid"))
        model.set_replication_options("LIST")
        counts = [model.evaluate(X, labels, **QUIET)[1] for _ in range(2)]
    assert np.array(counts).tolist() == [[0, 32]] * 2


def test_steps_count_over_all_replicas_and_leftovers_are_dropped():
    with scope(2):
        model = ready(models.plain, count=2, steps=64)
        assert_allclose(model.predict(X[:30], **QUIET), models.forward(START, X[:28])[2], atol=1e-6)
        model.fit(BATCHES, steps_per_epoch=4, epochs=4, verbose=0)
    assert_weights(model, trained(4, multiple=4))


def test_float64_data_are_narrowed_and_a_count_may_be_a_tensor():
    with scope(2):
        takes_tensor = not hasattr(keras.Model, "autotune_steps_per_execution")  # tf-keras compares it with "auto".
        model = ready(models.sequential, steps=tf.constant(8, tf.int64) if takes_tensor else 8)
        model.fit(np.float64(X), np.float64(Y), shuffle=False, **QUIET)
    assert_weights(model, trained(4, multiple=4))


def test_a_callback_can_stop_training_and_change_the_rate():
    stop = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: setattr(model, "stop_training", epoch == 1))
    rates = keras.callbacks.LearningRateScheduler(lambda epoch, _: models.RATE * (1 + epoch))
    with scope(2):
        model = ready(models.sequential)
        assert len(fit(model, epochs=5, callbacks=[stop, rates])["loss"]) == 2
    assert_weights(model, trained(4, multiple=8, weights=trained(4, multiple=4)))


@pytest.mark.representatives(1)
@pytest.mark.parametrize("asynchronous", [False, True])
def test_tensorboard(tmp_path, asynchronous):
    pytest.importorskip("tensorboard")
    with scope(2):
        model = ready(models.sequential)
        model.set_asynchronous_callbacks(asynchronous)
        history = fit(model, epochs=2, callbacks=[keras.callbacks.TensorBoard(str(tmp_path), update_freq=1)])
    events = [e for path in tmp_path.glob("train/events*") for e in tf.compat.v1.train.summary_iterator(str(path))]
    losses = [tf.make_ndarray(v.tensor) for event in events for v in event.summary.value if v.tag == "epoch_loss"]
    assert_allclose(losses, history["loss"], rtol=1e-6)


@keras_3
def test_backup_and_restore_resumes_at_its_epoch(tmp_path):
    backup = keras.callbacks.BackupAndRestore

    def interrupt(epoch, _):
        if epoch == 1:
            raise KeyboardInterrupt

    with scope(2):
        with pytest.raises(KeyboardInterrupt):
            crash = keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)
            fit(ready(models.sequential), epochs=3, callbacks=[backup(str(tmp_path)), crash])
        model = ready(models.sequential)
        assert len(fit(model, epochs=3, callbacks=[backup(str(tmp_path))])["loss"]) == 2
    assert_weights(model, trained(4, multiple=4, epochs=3))


class InPython(keras.utils.Sequence):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return X[index::8], Y[index::8]


UNKNOWN_LENGTH = BATCHES.filter(lambda *_: True)
BAD_DATA = {
    "a Python sequence": (lambda: {"x": InPython()}, "must know the shapes"),
    "a partial batch": (lambda: {"x": X, "y": Y, "batch_size": 5}, "last batch is smaller"),
    "dynamic shapes": (lambda: {"x": DATASET.batch(2)}, "drop_remainder=True"),
    "no length": (lambda: {"x": UNKNOWN_LENGTH}, "how many batches"),
    "too few batches": (lambda: {"x": BATCHES, "steps_per_epoch": 20}, "needs 20 batches, but the dataset has 16"),
    "uneven steps": (lambda: {"x": BATCHES, "steps_per_epoch": 6}, "does not divide the 6 steps"),
}


@pytest.mark.parametrize("case", BAD_DATA)
def test_data_that_an_ipu_refuses(case):
    data, message = BAD_DATA[case]
    with scope(1):
        with_no_options = models.plain()
        with_no_options.compile(keras.optimizers.SGD(models.RATE), "mse", steps_per_execution=4)
        for model in (ready(models.plain), with_no_options):
            with pytest.raises(ValueError, match=message):
                model.fit(**data(), verbose=0)


def test_data_that_run_out():
    with scope(1), pytest.raises(tf.errors.InvalidArgumentError, match="The data ran out"):
        model = models.plain()
        model.compile(keras.optimizers.SGD(models.RATE), "mse")
        model.fit(UNKNOWN_LENGTH, steps_per_epoch=20, verbose=0)


def test_int64_is_refused_as_by_an_infeed():
    with scope(1), pytest.raises(tf.errors.FailedPreconditionError, match="is int64"):
        ready(models.plain).fit(X, np.int64(Y), **QUIET)
