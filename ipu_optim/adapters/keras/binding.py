"""What the optimizers of all Keras versions share: Keras's conventions, translated for the step."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any, Callable, Iterable, Mapping

import tensorflow as tf

from ipu_optim import _compat, schema
from ipu_optim._compat.keras import batch_being_trained, keras, read
from ipu_optim.adapters.door import look_around
from ipu_optim.adapters.keras import batches
from ipu_optim.adapters.keras.saving import RATE, PositionalState
from ipu_optim.errors import ConfigWarning
from ipu_optim.spec import rate
from ipu_optim.spec.specification import Spec
from ipu_optim.step import applying
from ipu_optim.step.state import state_of

_OUR_OPTIONS = {
    "clipnorm": "clip_tensor_norm",
    "global_clipnorm": "clip_norm",
    "clipvalue": "clip_value",
    "weight_decay": "weight_decay",
    "use_ema": "moving_average",
    "loss_scale_factor": "loss_scale",
    "gradient_accumulation_steps": "gradient_accumulation_count",
}


class Binding:
    """An optimizer function at work for one Keras optimizer."""

    def __init__(self, function: Any) -> None:
        self.function, self._state = function, state_of(function)
        self.options = self._state.spec.options
        if self.options.outputs != ("loss",):
            schema.refuse("outputs", self.options.outputs, "Keras gives an optimizer only the loss. Remove it.")
        if self.options.loss_scale == 1 and keras.mixed_precision.global_policy().name == "mixed_float16":
            message = (
                "Nothing scales the loss, so small float16 gradients will vanish. Set loss_scale='dynamic' or 'auto'."
            )
            warnings.warn(message, ConfigWarning, stacklevel=4)
        self._step = self._state.step()
        self.iterations = self._state.scalar("iterations", dtype=tf.int64)
        source = self.options.learning_rate
        if isinstance(source, float):  # Callbacks assign to it.
            source = self._state.scalar(RATE, source)
        self.rate_variable = source if isinstance(source, tf.Variable) else None
        self._rate_options = dataclasses.replace(self.options, learning_rate=source)
        self._given_true_gradients = False
        self.saved = PositionalState(self._state)
        self._sizes: batches.BatchSizes | None = None
        self._last_weights: list[tf.Variable] = []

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

    def apply(self, optimizer: Any, grads_and_vars: Iterable[tuple[Any, Any]]) -> Any:
        """Take one replica's gradients, as a stock optimizer would sum them over replicas."""
        for theirs, ours in _OUR_OPTIONS.items():
            if getattr(optimizer, theirs, None):
                schema.refuse(theirs, getattr(optimizer, theirs), f"give the factory {ours} instead.")
        if getattr(optimizer, "gradient_transformers", None):
            message = (
                "gradient_transformers are not applied. The factory averages over micro-batches and replicas itself, "
                "and clips with its options clip_norm, clip_tensor_norm and clip_value."
            )
            warnings.warn(message, ConfigWarning, stacklevel=3)
        pairs, around = list(grads_and_vars), look_around(self.options, in_keras=True)
        if not around.accumulation:
            self._note_batch()
        self.saved.build([weight for _, weight in pairs])
        factor = tf.distribute.get_strategy().num_replicas_in_sync  # Keras has divided the loss by it.
        if self._given_true_gradients:
            factor = factor * self.loss_scale()
        elif self._step.changes_loss and not self._step.has_seen_loss and not around.wrapper_scales:
            raise ValueError(
                "loss_scale is set, but these gradients come from an unscaled loss. "
                "Differentiate optimizer.scale_loss(loss), computed inside the tape."
            )
        if tf.is_tensor(factor) or factor != 1:
            pairs = [(_times(gradient, factor), weight) for gradient, weight in pairs]
        supplied = {"learning_rate": self.rate_at(self.iterations)}
        if self._state.spec.reads_more_than_the_rate:
            supplied["global_step"] = tf.convert_to_tensor(self.iterations)
        done = applying.apply_gradients(self._state, pairs, supplied, self.iterations, around)
        self.saved.after_update()
        self._last_weights = [_compat.unwrap(weight) for _, weight in pairs]
        return done

    def _note_batch(self) -> None:
        averages = (self.options.gradient_accumulation_count or 1) > 1 and self.options.reduction == "mean"
        batch = batch_being_trained() if averages and tf.compat.v1.executing_eagerly_outside_functions() else None
        context = tf.distribute.get_replica_context()
        if batch is not None and context and not tf.get_static_value(context.replica_id_in_sync_group):
            self._sizes = self._sizes or batches.BatchSizes()
            self._sizes.note(batch)

    def end_fit(self) -> None:
        pending = sum(int(read(seen)) for seen in self._step.windows.counts_of(self._last_weights))
        batches.report_pending(pending, self.options.gradient_accumulation_count or 1)
        if self._sizes:
            self._sizes.report()

    def get_config(self) -> dict[str, Any]:
        config = self.function.to_config()
        if self.rate_variable is not None:
            config["learning_rate"] = float(read(self.rate_variable))
        config = _with_schedules(config, _serialized)
        for key, value in config.items():
            if any(callable(item) or _compat.is_variable(item) for item in tf.nest.flatten(value)):
                problem = "a saved model cannot hold it. Give it as plain data, or save with model.save_weights()."
                schema.refuse(key, value, problem)
        return config


def spec_from(config: Mapping[str, Any]) -> Spec:
    """Undo `Binding.get_config`."""
    return Spec.from_config(_with_schedules(config, _deserialized))


def _with_schedules(config: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """Convert each option that may be one of Keras's schedules, also in groups."""

    def converted(value: Any) -> Any:
        if isinstance(value, list):
            return [_with_schedules(item, convert) if isinstance(item, Mapping) else item for item in value]
        return convert(value)

    return {key: converted(value) for key, value in config.items()}


def _serialized(value: Any) -> Any:
    schedules = keras.optimizers.schedules
    return schedules.serialize(value) if isinstance(value, schedules.LearningRateSchedule) else value


def _deserialized(value: Any) -> Any:
    is_schedule = isinstance(value, Mapping) and "class_name" in value
    return keras.optimizers.schedules.deserialize(value) if is_schedule else value


def _times(gradient: Any, factor: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_times(gradient.values, factor), gradient.indices, gradient.dense_shape)
    return None if gradient is None else tf.cast(gradient, tf.float32) * factor
