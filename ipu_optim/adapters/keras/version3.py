"""The optimizer for Keras 3."""

from __future__ import annotations

from typing import Any, Mapping, NoReturn, Sequence

import tensorflow as tf

from ipu_optim._compat import note_owners
from ipu_optim._compat.keras import keras, self_scaling_base
from ipu_optim.adapters.keras.binding import Binding, function_from

if keras.backend.backend() != "tensorflow":
    raise ImportError(f"Keras runs on {keras.backend.backend()}. ipu_optim needs KERAS_BACKEND=tensorflow.")

_Base: Any = self_scaling_base()


class Optimizer(_Base):
    """An optimizer function for `model.compile`. Get one from `keras_optimizer()`."""

    def __init__(self, function: Any) -> None:
        super().__init__(learning_rate=lambda: None, name="ipu_optim")  # A number would become a second variable.
        self.step = Binding(function)

    @property
    def optimizer_function(self) -> Any:
        """The function behind this optimizer, with its `metrics` and `averaged_weights`."""
        return self.step.function

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        """Return what to differentiate. `apply` unscales."""
        return self.step.scale_loss(loss)

    def build(self, variables: Sequence[Any]) -> None:
        for variable in variables:
            if getattr(variable, "overwrite_with_gradient", False):
                raise TypeError(f"{variable.path} belongs to a float8 layer. Use float32, float16 or bfloat16.")
        note_owners(variable for variable in variables if isinstance(variable, keras.Variable))
        self.step.build(variables)
        self.built = bool(self.step.weights)

    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        weights = list(self.step.weights if trainable_variables is None else trainable_variables)
        if len(grads) != len(weights):
            raise ValueError(f"There are {len(grads)} gradients for {len(weights)} variables. Pass one for each.")
        self.build(weights)
        self.step.apply(self, zip(grads, weights))

    def apply_gradients(self, grads_and_vars: Any) -> Any:
        self.apply(*zip(*grads_and_vars))
        return self.iterations

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> NoReturn:
        raise TypeError("Give the factory the option exclude_from_weight_decay instead.")

    @property
    def iterations(self) -> tf.Variable:
        """The number of applied updates, at which schedules are read."""
        return self.step.iterations

    @property
    def learning_rate(self) -> Any:
        variable = self.step.rate_variable
        return self.step.rate_at(self.iterations) if variable is None else variable

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self.step.check_settable(value)
        self.learning_rate.assign(tf.cast(value, self.learning_rate.dtype))

    @property
    def variables(self) -> list[Any]:
        with tf.init_scope():
            return [keras.Variable(v, dtype=v.dtype.name, trainable=False, name=n) for n, v in self.step.state.items()]

    def set_weights(self, weights: Sequence[Any]) -> None:
        if all(hasattr(w, "parent") for w in weights):  # From an HDF5 file, whose loader builds nothing first.
            self.step.load({w.name.rpartition("/")[2]: _array(w) for w in weights})
        elif [tuple(w.shape) for w in weights] == [tuple(v.shape) for v in self.step.state.values()]:
            self.step.load(dict(zip(self.step.state, weights)))
        else:
            raise ValueError("Give one array for each of optimizer.variables, after optimizer.build(variables).")

    def save_own_variables(self, store: Any) -> None:
        for name, value in self.step.values().items():
            store[name] = value

    def load_own_variables(self, store: Any) -> None:
        self.step.load({name: store[name][...] for name in store.keys()})  # noqa: SIM118 (it is no dict)

    def get_config(self) -> dict[str, Any]:
        return self.step.get_config()

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Optimizer:
        with keras.utils.custom_object_scope(custom_objects or {}):
            return cls(function_from(config))


def _array(dataset: Any) -> Any:
    """Read an HDF5 dataset. The format has no bfloat16, which it holds as plain pairs of bytes."""
    return dataset[...].view(tf.bfloat16.as_numpy_dtype) if dataset.dtype.kind == "V" else dataset[...]
