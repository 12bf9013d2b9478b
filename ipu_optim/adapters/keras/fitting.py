"""What `fit` must do for the step besides its updates: finish the last window, and score and return any average.

Keras tells an optimizer nothing of epochs or of validation, so `fit` is given a callback that comes before all others.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

from ipu_optim._compat.keras import intercept_models, keras
from ipu_optim.adapters.keras.binding import Binding

_Callback: Any = keras.callbacks.Callback


class _AroundEpochs(_Callback):
    def __init__(self, binding: Binding) -> None:
        super().__init__()
        self._supports_tf_logs = True  # Or Keras 2 would fetch the logs of each batch for it.
        self._binding, self._is_last_epoch = binding, False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._is_last_epoch = epoch + 1 == self.params.get("epochs")
        self._binding.take_back_weights(self.model.trainable_weights)

    def on_test_begin(self, logs: Any = None) -> None:
        self._end_epoch()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._end_epoch()

    def _end_epoch(self) -> None:
        """If a later callback stops the run by this epoch's scores, the weights stay as they were scored."""
        if self._is_last_epoch or self.model.stop_training:
            self._binding.apply_pending(self.model.distribute_strategy)
        self._binding.hand_out_averages()


def _fit(signature: inspect.Signature, proceed: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    binding = _binding_of(model)
    if binding is None or not binding.acts_between_epochs:
        return proceed(model, *args, **kwargs)
    bound = signature.bind(model, *args, **kwargs)
    given = bound.arguments.get("callbacks") or []
    if not isinstance(given, keras.callbacks.CallbackList):
        bound.arguments["callbacks"] = [
            _AroundEpochs(binding),
            *(given if isinstance(given, (list, tuple)) else [given]),
        ]
        return proceed(*bound.args, **bound.kwargs)
    ours = _AroundEpochs(binding)
    ours.set_model(model)
    ours.set_params({"epochs": bound.arguments.get("epochs", 1)})
    given.callbacks.insert(0, ours)
    try:
        return proceed(model, *args, **kwargs)
    finally:
        given.callbacks.remove(ours)


def _train_on_batch(_: inspect.Signature, proceed: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    binding = _binding_of(model)
    if binding:
        binding.take_back_weights(model.trainable_weights)
    return proceed(model, *args, **kwargs)


def _binding_of(model: Any) -> Binding | None:
    binding = getattr(getattr(model, "optimizer", None), "_binding", None)
    return binding if isinstance(binding, Binding) else None


@functools.lru_cache(maxsize=None)
def install() -> None:
    intercept_models("fit", _fit)
    intercept_models("train_on_batch", _train_on_batch)
