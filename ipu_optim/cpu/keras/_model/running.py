"""`fit`, `evaluate` and `predict`, as Graphcore's Keras runs them."""

from __future__ import annotations

import contextlib
import inspect
from types import SimpleNamespace
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from ipu_optim._compat.keras import IS_KERAS_3, keras
from ipu_optim.cpu._compat import keras_loops
from ipu_optim.cpu.keras._model.execution import Run
from ipu_optim.cpu.keras._model.extension import extension_of
from ipu_optim.cpu.keras._model.programs import PREDICT, TEST, TRAIN


def run(method: str, stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for one of the three, for a model that was made in the scope of an `IPUStrategy`."""
    if extension_of(model) is None or tf.inside_function():  # In a function, stock Keras raises.
        return stock(model, *args, **kwargs)
    bound = inspect.signature(getattr(keras.Model, method)).bind(model, *args, **kwargs)
    bound.apply_defaults()
    given = SimpleNamespace(**bound.arguments)
    if getattr(given, "kwargs", None):
        raise TypeError(f"{method} does not take {', '.join(given.kwargs)}.")
    if method != "predict":
        keras_loops.check_compiled(model, method)
    prepare, finish = _METHODS[method]
    with contextlib.ExitStack() as scopes:
        scopes.enter_context(model.distribute_strategy.scope())
        if method == "fit":
            scopes.enter_context(keras_loops.trainable_as_compiled(model))
        return finish(model, given, scopes.enter_context(prepare(model, given)))


def _prepare_fit(model: Any, given: Any) -> Run:
    arrays = given.x, given.y, given.sample_weight
    if given.validation_split and given.validation_data is None:
        arrays, given.validation_data = keras_loops.split_for_validation(arrays, given.validation_split)
    names = "batch_size", "steps_per_epoch", "initial_epoch", "epochs", "shuffle", "class_weight"
    options = {name: getattr(given, name) for name in names}
    return Run(model, TRAIN, **dict(zip(("x", "y", "sample_weight"), arrays)), **options)


def _fit(model: Any, given: Any, run: Run) -> Any:
    callbacks = _callbacks(model, given, run, given.epochs)

    def end_batch(step: int, logs: Any) -> None:
        keras_loops.write_batch_summaries(logs, step)
        callbacks.on_train_batch_end(step, logs)

    if not IS_KERAS_3:
        model.train_tf_function = run.program.function  # The TensorBoard callback draws it.
    callbacks.on_train_begin()
    latest, logs = {}, None
    for epoch in range(keras_loops.first_epoch(model, given.initial_epoch), given.epochs):
        model.reset_metrics()
        callbacks.on_epoch_begin(epoch)
        for latest in run.epoch(callbacks.on_train_batch_begin, end_batch):  # noqa: B007
            pass
        logs = _as_python(latest)
        if given.validation_data is not None and keras_loops.validates_after(model, epoch, given.validation_freq):
            logs.update({f"val_{name}": value for name, value in _validate(model, given, callbacks).items()})
        callbacks.on_epoch_end(epoch, logs)
        if model.stop_training:
            break
    if given.epochs > 0 and hasattr(model.optimizer, "finalize_variable_values"):
        model.optimizer.finalize_variable_values(model.trainable_weights)
    callbacks.on_train_end(logs=logs)
    return model.history


def _validate(model: Any, given: Any, callbacks: Any) -> Any:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(given.validation_data)
    return model.evaluate(
        x=x,
        y=y,
        sample_weight=sample_weight,
        batch_size=given.validation_batch_size or given.batch_size,
        steps=given.validation_steps,
        callbacks=callbacks,
        return_dict=True,
    )


def _prepare_evaluate(model: Any, given: Any) -> Run:
    data = {"x": given.x, "y": given.y, "sample_weight": given.sample_weight}
    return Run(model, TEST, **data, batch_size=given.batch_size, steps_per_epoch=given.steps)


def _evaluate(model: Any, given: Any, run: Run) -> Any:
    callbacks = _callbacks(model, given, run)
    callbacks.on_test_begin()
    model.reset_metrics()
    logs = {}
    for logs in run.epoch(callbacks.on_test_batch_begin, callbacks.on_test_batch_end):  # noqa: B007
        pass
    logs = _as_python(logs)
    callbacks.on_test_end(logs=logs)
    return logs if given.return_dict else keras_loops.in_order(model, logs)


def _prepare_predict(model: Any, given: Any) -> Run:
    return Run(model, PREDICT, x=given.x, batch_size=given.batch_size, steps_per_epoch=given.steps)


def _predict(model: Any, given: Any, run: Run) -> Any:
    callbacks = _callbacks(model, given, run)
    callbacks.on_predict_begin()
    parts = list(
        run.epoch(
            callbacks.on_predict_batch_begin, lambda step, x: callbacks.on_predict_batch_end(step, {"outputs": x})
        )
    )
    if not parts:
        raise ValueError("There is nothing to predict: the data are empty.")
    callbacks.on_predict_end()
    return tf.nest.map_structure(lambda *each: np.concatenate(each), *parts)


def _callbacks(model: Any, given: Any, run: Run, epochs: int = 1) -> Any:
    if isinstance(given.callbacks, keras.callbacks.CallbackList):
        return given.callbacks
    verbose = 1 if given.verbose == "auto" else given.verbose
    has_history = hasattr(given, "epochs") or not IS_KERAS_3
    return keras.callbacks.CallbackList(
        given.callbacks,
        add_history=has_history,
        add_progbar=verbose != 0,
        model=model,
        verbose=verbose,
        epochs=epochs,
        steps=run.steps,
    )


def _as_python(logs: Any) -> Any:
    return tf.nest.map_structure(lambda value: value.numpy() if value.shape.rank else value.numpy().item(), logs)


_METHODS: dict[str, tuple[Callable[..., Run], Callable[..., Any]]] = {
    "fit": (_prepare_fit, _fit),
    "evaluate": (_prepare_evaluate, _evaluate),
    "predict": (_prepare_predict, _predict),
}
