"""The base of the optimizers that wrap a Keras optimizer."""

from __future__ import annotations

import warnings
from typing import Any, Iterable, Mapping, NoReturn, Sequence, TypeVar

import tensorflow as tf

from ipu_optim._compat import keras as compat
from ipu_optim._compat.keras import IS_KERAS_3, keras
from ipu_optim.cpu import _compat
from ipu_optim.cpu._compat import wrapped
from ipu_optim.cpu._compat.wrapped import Pairs
from ipu_optim.cpu._engine import functions, sparse
from ipu_optim.errors import IpuWarning

T = TypeVar("T")
_Base: Any = compat.self_scaling_base() if IS_KERAS_3 else compat.version_2_base()

_OF_THE_WRAPPED = ("lr", "learning_rate", "momentum", "beta_1", "beta_2", "rho", "epsilon", "weight_decay")
_CLIPPING = ("clipnorm", "global_clipnorm", "clipvalue")
_NEWER_THAN_GRAPHCORES = ("use_ema", "gradient_accumulation_steps", "loss_scale_factor")


class _PlainCall(type(_Base)):  # type: ignore[misc]
    """In tf-keras, the metaclass of the base insists on an optimizer as the first argument."""

    __call__ = type.__call__


class Wrapper(_Base, metaclass=_PlainCall):
    """Updates with the formula and the slots of `opt`, and has its hyperparameters as attributes.

    As in Graphcore's Keras, the wrapper counts the iterations, `opt` stays at its first, and its clipping is erased.
    """

    def __init__(self, opt: Any, name: str) -> None:
        super().__init__(name=name, **({"learning_rate": lambda: None} if IS_KERAS_3 else {}))
        if not isinstance(opt, Wrapper):
            _check(opt, type(self).__name__)
        for option in _CLIPPING:
            if getattr(opt, option) is not None:
                message = (
                    f"Graphcore's {type(self).__name__} erases the {option} of the optimizer that it wraps, so nothing "
                    f"is clipped. Set {option} on the wrapper once that exists, or use a factory's keras_optimizer()."
                )
                warnings.warn(message, IpuWarning, stacklevel=3)
                setattr(opt, option, None)
        self._opt, self._given_name = opt, name
        if not IS_KERAS_3:  # There, an attribute is enough to be in checkpoints.
            _compat.track(self, "_opt", opt)

    def __getattr__(self, name: str) -> Any:
        if name in _OF_THE_WRAPPED and "_opt" in vars(self):
            return getattr(self._opt, "learning_rate" if name == "lr" else name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (*_OF_THE_WRAPPED, *_CLIPPING) and "_opt" in vars(self):
            setattr(self._opt, "learning_rate" if name == "lr" else name, value)
        else:
            super().__setattr__(name, value)

    def __getattribute__(self, name: str) -> Any:
        if name in ("learning_rate", "weight_decay", *_CLIPPING) and "_opt" in vars(self):
            return getattr(self._opt, name)
        return super().__getattribute__(name)

    def get_name(self) -> str:
        return self._given_name

    def scale_loss(self, loss: Any) -> Any:
        return loss

    def get_gradients(self, loss: tf.Tensor, params: Any) -> list[Any]:
        """Return the gradients of the scaled loss, which `apply_gradients` expects."""
        weights = tf.nest.flatten(params)
        gradients = tf.gradients(self.scale_loss(loss), list(map(tensorflow_variable, weights)))
        for gradient, weight in zip(gradients, weights):
            if gradient is None:
                raise ValueError(f"The loss does not depend on {weight.name}. Leave it out, or make it untrainable.")
        return gradients

    def get_config(self) -> dict[str, Any]:
        return {"name": self._given_name, "opt": keras.optimizers.serialize(self._opt)}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Any:
        arguments = dict(config)
        inner = [keras.optimizers.deserialize(dict(arguments.pop("opt")), custom_objects)] if "opt" in config else []
        return cls(*inner, **arguments)

    def _stock(self) -> Any:
        return self._opt._stock() if isinstance(self._opt, Wrapper) else self._opt

    def _add_state(self, name: str, initial: Any, dtype: str) -> tf.Variable:
        shape, values = tf.constant(initial).shape.as_list(), lambda *_, **__: tf.constant(initial, dtype)
        if IS_KERAS_3:
            return self.add_variable(shape, values, dtype, name=name).value
        return self.add_weight(name, shape, tf.as_dtype(dtype), values, trainable=False)

    def _begin(self, grads_and_vars: Iterable[Any]) -> Pairs:
        """Return the pairs that have a gradient, made dense, once their slots exist."""
        pairs = [(tf.cast(sparse.dense(g), g.dtype), weight) for g, weight in grads_and_vars if g is not None]
        if not pairs:
            raise ValueError("No weight has a gradient. Check that the loss depends on the weights.")
        self._build_for([weight for _, weight in pairs])
        return pairs

    def _build_for(self, weights: Sequence[Any]) -> None:
        with tf.init_scope():
            _ = self.iterations  # Keras 2 creates it on first use.
        if isinstance(self._opt, Wrapper):
            self._opt._build_for(weights)
        else:
            wrapped.create_slots(self._opt, weights)
        if IS_KERAS_3:
            self.__dict__.setdefault("_to_train", tuple(weights))  # Keras would take them for this optimizer's own.
            self.built = True

    def _formula(self, pairs: Pairs) -> list[Any]:
        return self._opt._formula(pairs) if isinstance(self._opt, Wrapper) else wrapped.update(self._opt, pairs)

    def _update(self, pairs: Pairs) -> tf.Tensor:
        """Change the weights, and count that."""
        done = self._formula([(tf.cast(g, tensorflow_variable(weight).dtype), weight) for g, weight in pairs])
        for _, weight in pairs:
            if weight.constraint is not None:
                done.append(weight.assign(weight.constraint(weight)))
        wrapper = self
        while isinstance(wrapper, Wrapper):
            done.append(tensorflow_variable(wrapper.iterations).assign_add(1, read_value=False))
            wrapper = wrapper._opt
        return functions.after([each for each in done if isinstance(each, tf.Operation)])

    def _update_one_weight_at_a_time(self) -> NoReturn:
        raise TypeError(f"{type(self).__name__} cannot be wrapped again. Remove the optimizer around it.")

    if IS_KERAS_3:

        def build(self, variables: Sequence[Any]) -> None:
            if variables:  # Loading an HDF5 model passes none.
                self._build_for(variables)

        def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
            weights = vars(self).get("_to_train", ()) if trainable_variables is None else trainable_variables
            if len(grads) != len(weights):
                raise ValueError(f"There are {len(grads)} gradients for {len(weights)} variables. Pass one for each.")
            self.apply_gradients(zip(grads, weights))

    else:

        @property
        def weights(self) -> list[tf.Variable]:
            found = self._opt.variables
            return list(found() if callable(found) else found)

        def variables(self) -> list[tf.Variable]:
            return self.weights

        def get_slot(self, var: Any, slot_name: str) -> tf.Variable:
            return self._opt.get_slot(var, slot_name)


def tensorflow_variable(weight: Any) -> Any:
    return weight.value if IS_KERAS_3 and isinstance(weight, keras.Variable) else weight


def serializable(cls: T) -> T:
    return keras.utils.register_keras_serializable("ipu")(cls)


def _check(opt: Any, wrapper: str) -> None:
    kind = type(opt).__name__
    if hasattr(opt, "optimizer_function") or hasattr(opt, "inner_optimizer"):
        raise TypeError(f"{wrapper} cannot wrap an optimizer that scales the loss itself. Use that {kind} alone.")
    if not (wrapped.is_version_2(opt) or isinstance(opt, keras.optimizers.Optimizer)):
        raise TypeError(f"opt is a {type(opt).__module__}.{kind}. {wrapper} wraps an optimizer of tf.keras.")
    for option in _NEWER_THAN_GRAPHCORES:
        if getattr(opt, option, None):
            raise ValueError(f"{wrapper} cannot honor {option}, which Graphcore's Keras lacks. Remove it from {kind}.")
    stuck = ["its learning rate's schedule"] * wrapped.has_schedule(opt)
    stuck += ["its bias correction"] * hasattr(opt, "beta_1")
    if stuck:
        message = (
            f"Graphcore's {wrapper} never advances the iterations of the {kind} inside it, which holds "
            f"{' and '.join(stuck)} at the first step. A factory's keras_optimizer() scales and accumulates too."
        )
        warnings.warn(message, IpuWarning, stacklevel=4)
