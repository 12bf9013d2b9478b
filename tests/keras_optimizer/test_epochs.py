"""What `fit` trains on, scores and leaves in the weights. The loss is the mean of x times one weight, from 0."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from ipu_optim import schedule_free_adamw, sgd
from ipu_optim._compat.keras import IS_KERAS_3, keras
from tests.keras_optimizer.networks import keras_2

ONE = np.ones([1, 1], "f")
AVERAGING = {
    # A gradient of 1 gives these weights after one to four updates, and then these averages.
    "moving": (lambda: sgd(1.0, moving_average=0.5), [-1, -2, -3, -4], [-0.5, -1.25, -2.125, -3.0625]),
    "schedule-free": (lambda: schedule_free_adamw(1.0, beta1=0.5), [-1, -1.75, -2.5, -3.25], [-1, -1.5, -2, -2.5]),
}
each_average = pytest.mark.parametrize(("make", "trained", "averages"), AVERAGING.values(), ids=AVERAGING)


def output(_, predicted):
    return predicted


def line(function, **options):
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(function.keras_optimizer(), output, **options)
    return model


def weight(model):
    return model.get_weights()[0].item()


def fit(model, xs=(1,), batch_size=1, **options):
    x = np.float32(xs).reshape(-1, 1)
    model.fit(x, x, batch_size=batch_size, shuffle=False, verbose=0, **options)
    return weight(model)


@pytest.mark.representatives(1)
@pytest.mark.parametrize("eagerly", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_short_batch_counts_by_its_examples(dtype, eagerly):
    model = line(sgd(1.0, gradient_accumulation_count=2, gradient_dtype=dtype), run_eagerly=eagerly)
    assert_allclose(fit(model, [1, 1, 1, 9], 3), -3, rtol=1e-6)


@pytest.mark.representatives(1)
@pytest.mark.parametrize(("options", "step"), [({}, -3), ({"reduction": "sum", "loss_scale": "dynamic"}, -9)])
def test_the_last_window_is_applied_before_it_is_scored(options, step):
    function = sgd(1.0, gradient_accumulation_count=4, **options)
    model = line(function)
    assert_allclose([fit(model, [1, 2, 6], validation_data=(ONE, ONE)), *model.history.history["val_loss"]], step)
    assert (int(model.optimizer.iterations), int(function.metrics["pending_micro_batches"])) == (1, 0)


def test_a_window_goes_on_into_the_next_epoch_and_through_a_checkpoint(tmp_path):
    """The windows hold the examples (1, 1, 10, 1, 1) and (10)."""
    first, second = (line(sgd(1.0, gradient_accumulation_count=3)) for _ in range(2))
    path = str(tmp_path / ("{epoch}.weights.h5" if IS_KERAS_3 else "{epoch}"))
    saving = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
    assert_allclose(fit(first, [1, 1, 10], 2, epochs=2, callbacks=[saving]), -14 / 5 - 10, rtol=1e-6)
    second.load_weights(path.format(epoch=1))
    assert fit(second, [1, 1, 10], 2) == weight(first)


def test_a_run_that_is_stopped_inside_an_epoch():
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch == 1

    model = line(sgd(1.0, gradient_accumulation_count=4))
    callbacks = keras.callbacks.CallbackList([Stop()], add_history=True, model=model)
    assert fit(model, [1, 3, 100], epochs=5, callbacks=callbacks) == -2
    assert len(callbacks.callbacks) == 2


@pytest.mark.representatives(1)
@each_average
def test_the_average_is_scored_and_left_in_the_weights(make, trained, averages):
    function = make()
    model = line(function)
    assert_allclose(fit(model, epochs=2, validation_data=(ONE, ONE)), averages[1], rtol=1e-5)
    assert_allclose(model.history.history["val_loss"], averages[:2], rtol=1e-5)
    with function.averaged_weights():
        assert_allclose(weight(model), averages[1], rtol=1e-5)
    assert_allclose(fit(model), averages[2], rtol=1e-5)
    model.train_on_batch(ONE, ONE)
    assert_allclose(weight(model), trained[3], rtol=1e-5)
    with function.averaged_weights():
        assert_allclose(weight(model), averages[3], rtol=1e-5)


@pytest.mark.representatives(1)
@each_average
def test_a_saved_model_is_the_average_and_goes_on_as_if_unbroken(make, trained, averages, tmp_path):
    path = str(tmp_path / ("model.keras" if IS_KERAS_3 else "model.h5"))
    fit(line(make()), epochs=3, callbacks=[keras.callbacks.ModelCheckpoint(path)])
    loaded = keras.models.load_model(path, custom_objects={"output": output})
    assert_allclose([weight(loaded), fit(loaded)], averages[2:], rtol=1e-5)


@pytest.mark.representatives(1)
@pytest.mark.parametrize(("kind", "next_step"), [("moving", -0.5), ("schedule-free", -1 / 4)])
def test_training_goes_on_from_the_best_weights_that_were_restored(kind, next_step):
    make, _, averages = AVERAGING[kind]
    model, stop = line(make()), keras.callbacks.EarlyStopping("loss", mode="max", patience=2, restore_best_weights=True)
    assert_allclose(fit(model, epochs=9, callbacks=[stop]), averages[0], rtol=1e-5)
    assert_allclose(fit(model), averages[0] + next_step, rtol=1e-5)


@keras_2
def test_in_graph_mode():
    with tf.Graph().as_default():
        model = line(sgd(1.0, gradient_accumulation_count=2, moving_average=0.5))
        assert_allclose([fit(model, [1, 1, 1]), fit(model)], AVERAGING["moving"][2][1:3])
