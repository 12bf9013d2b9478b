"""The optimizer for Keras 2.6, stock or Graphcore's, and for tf-keras."""

from __future__ import annotations

from typing import Any, Iterable, NoReturn, Sequence

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim._compat import keras as compat
from ipu_optim.adapters.keras.binding import Binding
from ipu_optim.step.gradients import without_unused

_Base: Any = compat.version_2_base()
_Schedule: Any = compat.keras.optimizers.schedules.LearningRateSchedule


class Optimizer(_Base):
    """An optimizer function for `model.compile`. Get one from `keras_optimizer()`.

    Stock Keras calls `minimize`. Graphcore's calls `get_gradients` for each micro-batch and `apply_gradients` for
    each update, and refuses a class that overrides `minimize`.
    """

    def __init__(self, function: Any) -> None:
        super().__init__(name="ipu_optim")
        self._binding = Binding(function)
        _compat.track(self, "step", self._binding.saved.trackable)

    @property
    def optimizer_function(self) -> Any:
        """The function behind this optimizer, with its `metrics` and `averaged_weights`."""
        return self._binding.function

    def scale_loss(self, loss: Any) -> Any:
        """Return what to differentiate. `apply_gradients` unscales."""
        return (lambda: self.scale_loss(loss())) if callable(loss) else self._binding.scale_loss(loss)

    get_scaled_loss = scale_loss

    def get_unscaled_gradients(self, grads: Iterable[Any]) -> list[Any]:
        """Return one micro-batch's true gradients, which `apply_gradients` expects from then on."""
        return self._binding.unscale(grads)

    def get_gradients(self, loss: tf.Tensor, params: Any) -> list[Any]:
        weights = tf.nest.flatten(params)
        pairs = list(zip(tf.gradients(self.scale_loss(loss), weights), weights))
        return [gradient for gradient, _ in without_unused(pairs, self._binding.options)]

    def apply_gradients(
        self, grads_and_vars: Iterable[Any], name: str | None = None, experimental_aggregate_gradients: bool = True
    ) -> Any:
        if not experimental_aggregate_gradients:
            raise ValueError("This optimizer averages over replicas itself. Pass it each replica's own gradients.")
        with tf.name_scope(name or "ipu_optim"):
            return self._binding.apply(self, grads_and_vars)

    def _update_one_weight_at_a_time(self) -> NoReturn:
        raise TypeError(
            "A wrapper that updates one weight at a time cannot drive this optimizer. Remove the wrapper. If "
            "set_gradient_accumulation_options has added it, leave use_v2_gradient_accumulation_optimizer at False."
        )

    def _current_rate(self) -> tf.Tensor:
        return self._binding.rate_at(self.iterations)

    def _build_for(self, weights: Sequence[Any]) -> None:
        self._binding.saved.build(weights)

    def set_weights(self, weights: Sequence[Any]) -> None:
        self._binding.saved.set_weights(weights)

    @property
    def loss_scale(self) -> tf.Tensor:
        return self._binding.loss_scale()

    @property
    def iterations(self) -> tf.Variable:
        """The number of applied updates, at which schedules are read."""
        return self._binding.iterations

    @property
    def learning_rate(self) -> Any:
        variable = self._binding.rate_variable
        return _ScheduledRate(self._binding) if variable is None else variable

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self._binding.check_settable(value)
        compat.keras.backend.set_value(self._binding.rate_variable, value)

    lr = learning_rate

    @property
    def weights(self) -> list[tf.Variable]:
        return list(self._binding.saved.listed_variables().values())

    def variables(self) -> list[tf.Variable]:
        return list(self._binding.saved.saved_variables().values())

    def get_slot(self, var: Any, slot_name: str) -> tf.Variable | None:
        # get_slot_names() must stay empty: TensorFlow saves each slot that it lists, and ours are tracked already.
        return self._binding.function.get_slot(var, slot_name)

    def get_config(self) -> dict[str, Any]:
        return self._binding.get_config()


class _ScheduledRate(_Schedule):
    """A schedule to the callbacks that look for one, and a read-only variable to the rest."""

    is_tensor_like = True
    dtype = tf.float32

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self.assign = binding.check_settable

    def __call__(self, step: Any) -> tf.Tensor:
        return self._binding.rate_at(step)

    def numpy(self) -> Any:
        return self(self._binding.iterations).numpy()

    def __float__(self) -> float:
        return float(self.numpy())
