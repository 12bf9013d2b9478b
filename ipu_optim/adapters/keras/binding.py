"""What the optimizers of all Keras versions share: Keras's conventions, translated for the step."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any, Iterable, Mapping, Sequence

import tensorflow as tf

from ipu_optim import _compat, schema
from ipu_optim._compat.keras import initialize_with_model, keras, read, renamed
from ipu_optim.errors import ConfigWarning
from ipu_optim.spec import rate
from ipu_optim.step import gradients as intake
from ipu_optim.step import variables

_OUR_OPTIONS = {
    "clipnorm": "clip_tensor_norm",
    "global_clipnorm": "clip_norm",
    "clipvalue": "clip_value",
    "weight_decay": "weight_decay",
    "use_ema": "moving_average",
    "loss_scale_factor": "loss_scale",
    "gradient_accumulation_steps": "gradient_accumulation_count",
}


class Binding(_compat.Trackable):
    """An optimizer function at work for one Keras optimizer.

    Its state is saved by each weight's position, as Keras does it: layer names change between processes, and a
    SavedModel with TensorFlow's slots loads only where their owner's class is known.
    """

    def __init__(self, function: Any) -> None:
        self.function, self.options = function, function._options
        if self.options.outputs != ("loss",):
            schema.refuse("outputs", self.options.outputs, "Keras gives an optimizer only the loss. Remove it.")
        if self.options.loss_scale == 1 and keras.mixed_precision.global_policy().name == "mixed_float16":
            message = "Nothing scales the loss, so small float16 gradients will vanish. Set loss_scale='dynamic'."
            warnings.warn(message, ConfigWarning, stacklevel=4)
        self._step = function._step()
        self.iterations = function._scalar("iterations", dtype=tf.int64)
        source = self.options.learning_rate
        if isinstance(source, float):  # Callbacks assign to it.
            source = function._scalar("base_learning_rate", source)
        self.rate_variable = source if isinstance(source, tf.Variable) else None
        self._rate_options = dataclasses.replace(self.options, learning_rate=source)
        self._given_true_gradients = False
        self.weights: list[Any] = []
        self._waiting: Mapping[str, Any] | None = None
        self.state: dict[str, tf.Variable] = {}
        self._track_state()

    def rate_at(self, step: Any) -> tf.Tensor:
        return rate.on_device(self._rate_options, tf.convert_to_tensor(step) + self.options.first_step)

    def check_settable(self, value: Any) -> None:
        if self.rate_variable is None or callable(value):
            raise TypeError(
                "The learning rate can be set only from one number to another. To drive it from a callback, "
                "give the factory a number as learning_rate; to use a schedule, give the factory that."
            )

    def loss_scale(self) -> tf.Tensor:
        return tf.convert_to_tensor(self._step.counters.loss_scale(), tf.float32)

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        self._given_true_gradients = False
        return self._step.scale_loss(loss)

    def unscale(self, gradients: Iterable[Any]) -> list[Any]:
        self._given_true_gradients = True
        return [_times(gradient, 1 / self.loss_scale()) for gradient in gradients]

    def build(self, weights: Sequence[Any]) -> None:
        """Create state for all the weights that may train, so that what is saved does not depend on the loss."""
        given, known = ({id(_compat.unwrap(w)): w for w in some} for some in (weights, self.weights))
        if given.keys() <= known.keys():
            return
        plain = [_compat.unwrap(weight) for weight in given.values()]
        chosen = {id(weight) for weight in variables.select(self.options.var_list, lambda: plain)}
        self.function._create_state([weight for weight in plain if id(weight) in chosen], accumulators=True)
        loaded = dict(self.state)  # These have their saved values, or ones that were assigned since.
        self.weights = list((given if given.keys() >= known.keys() else {**known, **given}).values())
        self._track_state()
        if self._waiting:
            with tf.init_scope():
                self.load({**self._waiting, **loaded})

    def apply(self, optimizer: Any, grads_and_vars: Iterable[tuple[Any, Any]]) -> Any:
        """Take one replica's gradients, as a stock optimizer would sum them over replicas."""
        for theirs, ours in _OUR_OPTIONS.items():
            if getattr(optimizer, theirs, None):
                schema.refuse(theirs, getattr(optimizer, theirs), f"give the factory {ours} instead.")
        pairs = list(grads_and_vars)
        self.build([weight for _, weight in pairs])
        factor = tf.distribute.get_strategy().num_replicas_in_sync  # Keras has divided the loss by it.
        if self._given_true_gradients:
            factor = factor * self.loss_scale()
        elif self._step.changes_loss and not self._step.has_seen_loss and intake.scales_loss(self._step):
            raise ValueError(
                "loss_scale is set, but these gradients come from an unscaled loss. "
                "Differentiate optimizer.scale_loss(loss), computed inside the tape."
            )
        if tf.is_tensor(factor) or factor != 1:
            pairs = [(_times(gradient, factor), weight) for gradient, weight in pairs]
        return intake.apply_gradients(
            self._step, pairs, {"learning_rate": self.rate_at(self.iterations)}, self.iterations
        )

    def values(self) -> dict[str, Any]:
        return {**(self._waiting or {}), **{name: variable.numpy() for name, variable in self.state.items()}}

    def load(self, values: Mapping[str, Any]) -> None:
        """Take a saved state. One that does not fit gives a warning, as in Keras, so that the weights still load."""
        self._waiting = None
        if not self.weights and values.keys() > self.state.keys():  # The rest is loaded when it is built.
            self._waiting, values = values, {name: values[name] for name in self.state}
        saved = {name: tuple(value.shape) for name, value in values.items()}
        own = {name: tuple(variable.shape) for name, variable in self.state.items()}
        differences = [
            f"{name} is {saved.get(name, 'absent')} in the file and {own.get(name, 'absent')} here"
            for name in {**own, **saved}
            if saved.get(name) != own.get(name)
        ]
        if differences:
            message = f"The saved optimizer state does not fit, and is not loaded: {'; '.join(differences[:3])}."
            warnings.warn(message, ConfigWarning, stacklevel=2)
            return
        for name, variable in self.state.items():
            variable.assign(tf.cast(values[name], variable.dtype))

    def get_config(self) -> dict[str, Any]:
        config = self.function.to_config()
        if self.rate_variable is not None:
            config["learning_rate"] = float(read(self.rate_variable))
        elif isinstance(config["learning_rate"], keras.optimizers.schedules.LearningRateSchedule):
            config["learning_rate"] = keras.optimizers.schedules.serialize(config["learning_rate"])
        for key, value in config.items():
            if any(callable(item) or _compat.is_variable(item) for item in tf.nest.flatten(value)):
                problem = "a saved model cannot hold it. Give it as plain data, or save with model.save_weights()."
                schema.refuse(key, value, problem)
        return config

    def _track_state(self) -> None:
        found = dict(sorted(self.function._scalars.items()))
        for position, weight in enumerate(self.weights):
            for slot in self.function.get_slot_names():
                found[f"weight_{position}.{slot}"] = self.function.get_slot(weight, slot)
        self.state = {}
        with tf.init_scope():
            for name, variable in found.items():
                if variable is not None:  # HDF5 needs distinct names, and a checkpoint distinct objects.
                    name = name.replace("/", ".")
                    self.state[name] = self._track_trackable(renamed(variable, name), name, overwrite=True)
                    initialize_with_model(variable)


def function_from(config: Mapping[str, Any]) -> Any:
    """Undo `Binding.get_config`."""
    import ipu_optim  # Keras calls up from here, to the registry above.

    options = dict(config)
    if isinstance(options["learning_rate"], Mapping) and "class_name" in options["learning_rate"]:
        options["learning_rate"] = keras.optimizers.schedules.deserialize(options["learning_rate"])
    return ipu_optim.get(options.pop("optimizer"))(**options)


def _times(gradient: Any, factor: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_times(gradient.values, factor), gradient.indices, gradient.dense_shape)
    return None if gradient is None else tf.cast(gradient, tf.float32) * factor
