"""The optimizer for Keras 3."""

from __future__ import annotations

from typing import Any, NoReturn, Sequence

import tensorflow as tf

from ipu_optim._compat import note_owners
from ipu_optim._compat.keras import keras, self_scaling_base
from ipu_optim.adapters.keras.binding import Binding

if keras.backend.backend() != "tensorflow":
    raise ImportError(f"Keras runs on {keras.backend.backend()}. ipu_optim needs KERAS_BACKEND=tensorflow.")

_Base: Any = self_scaling_base()


class Optimizer(_Base):
    """An optimizer function for `model.compile`. Get one from `keras_optimizer()`."""

    def __init__(self, function: Any) -> None:
        super().__init__(learning_rate=lambda: None, name="ipu_optim")  # A number would become a second variable.
        self._binding = Binding(function)
        self._saved = self._binding.saved
        self.step = self._saved.trackable  # Checkpoints hold this name.

    @property
    def optimizer_function(self) -> Any:
        """The function behind this optimizer, with its `metrics` and `averaged_weights`."""
        return self._binding.function

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        """Return what to differentiate. `apply` unscales."""
        return self._binding.scale_loss(loss)

    def build(self, variables: Sequence[Any]) -> None:
        for variable in variables:
            if getattr(variable, "overwrite_with_gradient", False):
                raise TypeError(f"{variable.path} belongs to a float8 layer. Use float32, float16 or bfloat16.")
        note_owners(variable for variable in variables if isinstance(variable, keras.Variable))
        self._saved.build(variables)
        self.built = bool(self._saved.trainable)

    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        weights = list(self._saved.trainable if trainable_variables is None else trainable_variables)
        if len(grads) != len(weights):
            raise ValueError(f"There are {len(grads)} gradients for {len(weights)} variables. Pass one for each.")
        self.build(weights)
        self._binding.apply(self, zip(grads, weights))

    def apply_gradients(self, grads_and_vars: Any) -> Any:
        self.apply(*zip(*grads_and_vars))
        return self.iterations

    def finalize_variable_values(self, var_list: Any) -> None:
        """Keras calls this when `fit` ends, which is too late for what `fitting` does."""

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> NoReturn:
        raise TypeError("Give the factory the option exclude_from_weight_decay instead.")

    @property
    def iterations(self) -> tf.Variable:
        """The number of applied updates, at which schedules are read."""
        return self._binding.iterations

    @property
    def learning_rate(self) -> Any:
        variable = self._binding.rate_variable
        return self._binding.rate_at(self.iterations) if variable is None else variable

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self._binding.check_settable(value)
        self.learning_rate.assign(tf.cast(value, self.learning_rate.dtype))

    @property
    def variables(self) -> list[Any]:
        with tf.init_scope():
            return [
                keras.Variable(v, dtype=v.dtype.name, trainable=False, name=n)
                for n, v in self._saved.listed_variables().items()
            ]

    def set_weights(self, weights: Sequence[Any]) -> None:
        self._saved.set_weights(weights)

    def save_own_variables(self, store: Any) -> None:
        self._saved.save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        self._saved.load_own_variables(store)

    def get_config(self) -> dict[str, Any]:
        return self._binding.get_config()
