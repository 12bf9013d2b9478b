"""What Keras's models must do for the step, though Keras tells an optimizer nothing of them.

`compile` makes the model known to its optimizer. `fit` is given a callback that comes before all others, to finish
the last window, to score and return any average, and to add the optimizer's metrics to each epoch's logs.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from ipu_optim._compat import keras as compat
from ipu_optim._compat.keras import intercept_models, keras
from ipu_optim.adapters.keras.binding import Binding
from ipu_optim.errors import ConfigWarning
from ipu_optim.state.formats import keras as file_format
from ipu_optim.state.variables import Writer

_Callback: Any = keras.callbacks.Callback
_Loss: Any = keras.losses.Loss
_STATE = "ipu_optim_state"
"""An attribute of a model. Files of tf-keras hold this name."""


class _AroundEpochs(_Callback):
    def __init__(self, binding: Binding) -> None:
        super().__init__()
        self._supports_tf_logs = True  # Or Keras 2 would fetch the logs of each batch for it.
        self._binding, self._is_last_epoch = binding, False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._is_last_epoch = epoch + 1 == self.params.get("epochs")
        self._binding.take_back_weights(self.model)

    def on_test_begin(self, logs: Any = None) -> None:
        self._end_epoch()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._end_epoch()
        if logs is not None:  # Not after each batch, since an IPU copies all variables to the host to read one.
            logs.update({**self._binding.logs(), **logs})

    def _end_epoch(self) -> None:
        """If a later callback stops the run by this epoch's scores, the weights stay as they were scored."""
        if self._is_last_epoch or self.model.stop_training:
            self._binding.apply_pending(self.model.distribute_strategy)
        self._binding.hand_out_averages()


def _fit(_: inspect.Signature, proceed: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    binding = _binding_of(model)
    if binding is None or not binding.acts_between_epochs:
        return proceed(model, *args, **kwargs)
    arguments = compat.fit_arguments(args, kwargs)
    given = arguments.get("callbacks") or []
    if not isinstance(given, keras.callbacks.CallbackList):
        arguments["callbacks"] = [_AroundEpochs(binding), *(given if isinstance(given, (list, tuple)) else [given])]
        return proceed(model, **arguments)
    ours = _AroundEpochs(binding)
    ours.set_model(model)
    ours.set_params({"epochs": arguments.get("epochs", 1)})
    given.callbacks.insert(0, ours)
    try:
        return proceed(model, *args, **kwargs)
    finally:
        given.callbacks.remove(ours)


def _train_on_batch(_: inspect.Signature, proceed: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    binding = _binding_of(model)
    if binding:
        binding.take_back_weights(model)
    return proceed(model, *args, **kwargs)


class _StateBesideTheModel(_Loss):
    """tf-keras passes over optimizers of its older family in `.keras` and `.weights.h5` files, but not over a loss."""

    def __init__(self, binding: Binding) -> None:
        super().__init__()
        self.save_own_variables, self.load_own_variables = (
            binding.saved.save_own_variables,
            binding.saved.load_own_variables,
        )

    def call(self, y_true: Any, y_pred: Any) -> Any:
        raise TypeError("This only holds an optimizer's state.")


def _compile(_: inspect.Signature, proceed: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    revived = compat.revived_members(getattr(model, "optimizer", None), "step")
    result, binding = proceed(model, *args, **kwargs), _binding_of(model)
    vars(model).pop(_STATE, None)
    if binding:
        binding.saved.note_model(model)
        if compat.HAS_OWN_FORMAT and not compat.IS_KERAS_3:
            vars(model)[_STATE] = _StateBesideTheModel(binding)
        values = {name: compat.read(each) for name, each in revived.items() if isinstance(each, tf.Variable)}
        if values:
            raw = file_format.read({name: np.asarray(value) for name, value in values.items()}, list(revived))
            binding.saved.load(raw, Writer(compat.session()))
    return result


def _save_weights(
    signature: inspect.Signature, proceed: Callable[..., Any], model: Any, *args: Any, **kwargs: Any
) -> Any:
    result, arguments = proceed(model, *args, **kwargs), signature.bind(model, *args, **kwargs).arguments
    if _binding_of(model) and compat.saves_weights_alone(arguments):
        message = (
            "Keras 2 leaves the optimizer's state out of an HDF5 file of weights. To go on training later, use "
            "model.save, or give save_weights a name that does not end in .h5."
        )
        warnings.warn(message, ConfigWarning, stacklevel=3)
    return result


def _binding_of(model: Any) -> Binding | None:
    binding = getattr(getattr(model, "optimizer", None), "_binding", None)
    return binding if isinstance(binding, Binding) else None


@functools.lru_cache(maxsize=None)
def install() -> None:
    intercept_models("compile", _compile)
    intercept_models("fit", _fit)
    intercept_models("train_on_batch", _train_on_batch)
    if not compat.IS_KERAS_3:
        intercept_models("save_weights", _save_weights)
