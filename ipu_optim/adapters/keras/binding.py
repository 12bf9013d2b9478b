"""What the optimizers of all Keras versions share: Keras's conventions, translated for the step."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Iterable, Mapping, Sequence

import tensorflow as tf

from ipu_optim import _compat, schema, targets
from ipu_optim._compat.keras import batch_being_trained, keras, read, session
from ipu_optim.adapters.context import find_context
from ipu_optim.adapters.keras.saving import SavedState
from ipu_optim.errors import ConfigError
from ipu_optim.spec import rate
from ipu_optim.spec.specification import Spec
from ipu_optim.state.names import AVERAGE_CHECKSUM, BASE_RATE
from ipu_optim.step import applying, handing_out, moving_average
from ipu_optim.step.state import state_of
from ipu_optim.targets.base import under_an_ipu_strategy

_OUR_OPTIONS = {
    "clipnorm": "clip_tensor_norm",
    "global_clipnorm": "clip_norm",
    "clipvalue": "clip_value",
    "weight_decay": "weight_decay",
    "use_ema": "moving_average",
    "loss_scale_factor": "loss_scale",
    "gradient_accumulation_steps": "gradient_accumulation_count",
    "gradient_transformers": "clip_norm, clip_tensor_norm or clip_value",
}
_OUR_SPELLINGS = {"beta_1": "beta1", "beta_2": "beta2", "rho": "decay", "ema_momentum": "moving_average"}


class Binding:
    """An optimizer function at work for one Keras optimizer."""

    def __init__(self, function: Any) -> None:
        self.function, self._state = function, state_of(function)
        if self._state.spec.options.outputs != ("loss",):
            schema.refuse(
                "outputs", self._state.spec.options.outputs, "Keras gives an optimizer only the loss. Remove it."
            )
        if self._lacks_a_scale():  # Keras would add one to a stock optimizer.
            self._state.change_spec(Spec.from_config({**function.to_config(), "loss_scale": "auto"}))
        self.options = self._state.spec.options
        self._step, store = self._state.step(), self._state.store()
        self.iterations = store.scalar("iterations", dtype=tf.int64)
        source = self.options.learning_rate
        if isinstance(source, float):  # Callbacks assign to it.
            source = store.scalar(BASE_RATE, source)
        self.rate_variable = source if isinstance(source, tf.Variable) else None
        self._rate_options = dataclasses.replace(self.options, learning_rate=source)
        self._given_true_gradients = False
        self._accumulates = (self.options.gradient_accumulation_count or 1) > 1
        if self._accumulates and self.options.reduction == "mean" and _compat.root_graph() is None:
            self._step.windows.counts_examples = True
        self._average_slot = moving_average.slot_for(self._state.spec)
        self._checksum = store.scalar(AVERAGE_CHECKSUM, dtype=tf.int32) if self._average_slot else None
        self.saved = SavedState(self._state)
        self._last_weights: list[tf.Variable] = []

    def _lacks_a_scale(self) -> bool:
        is_mixed = keras.mixed_precision.global_policy().name == "mixed_float16"
        return is_mixed and self._state.spec.options.loss_scale is None

    def check_assignment(self, name: str, value: Any) -> None:
        """Refuse an attribute that a stock optimizer would follow. Keras's wrappers may switch some off."""
        if name in _OUR_OPTIONS:
            if value:
                schema.refuse(name, value, f"give the factory {_OUR_OPTIONS[name]} instead.")
        elif name != "learning_rate" and _OUR_SPELLINGS.get(name, name) in self._state.spec.option_names:
            ours = _OUR_SPELLINGS.get(name, name)
            schema.refuse(name, value, f"only the rate can be set. Give the factory {ours}, perhaps as a tf.Variable.")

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

    def _used_scale(self, weights: Sequence[tf.Variable] = ()) -> tf.Tensor:
        scale = self._step.used_scales.peek(weights)
        return self.loss_scale() if scale is None else scale

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        self._given_true_gradients = False
        return self._step.scale_loss(loss)

    def unscale(self, gradients: Iterable[Any]) -> list[Any]:
        self._given_true_gradients = True
        return [_times(gradient, 1 / self._used_scale()) for gradient in gradients]

    def apply(self, optimizer: Any, grads_and_vars: Iterable[tuple[Any, Any]]) -> Any:
        """Take one replica's gradients, as a stock optimizer would sum them over replicas."""
        if getattr(optimizer, "gradient_transformers", None):  # The list may have been changed in place.
            self.check_assignment("gradient_transformers", optimizer.gradient_transformers)
        if self._lacks_a_scale():
            raise ConfigError(
                "Under mixed_float16 the loss needs a scale, but this optimizer was in use before that policy was set. "
                "Give the factory loss_scale='auto', or loss_scale=1 for none.",
                key="loss_scale",
            )
        pairs, context = list(grads_and_vars), find_context(self.options, in_keras=True)
        weights = [_compat.unwrap(weight) for _, weight in pairs]
        self.saved.build([weight for _, weight in pairs])
        if _compat.root_graph() is None:  # A loop of the user's own may follow a fit.
            with tf.init_scope():
                self.take_back_weights()
        factor = tf.distribute.get_strategy().num_replicas_in_sync  # Keras has divided the loss by it.
        if self._given_true_gradients:
            factor = factor * self._used_scale(weights)
        elif self._step.changes_loss and not self._step.has_seen_loss and not context.wrapper_scales:
            raise ValueError(
                "loss_scale is set, but these gradients come from an unscaled loss. "
                "Differentiate optimizer.scale_loss(loss), computed inside the tape."
            )
        if tf.is_tensor(factor) or factor != 1:
            pairs = [(_times(gradient, factor), weight) for gradient, weight in pairs]
        supplied = self._supplied()
        batch = batch_being_trained() if self._step.windows.counts_examples and not context.accumulation else None
        if batch is not None:
            supplied["examples"] = tf.cast(tf.shape(batch)[0], tf.float32)
        done = applying.apply_gradients(self._state, pairs, supplied, self.iterations, context)
        self.saved.after_update()
        self._last_weights = weights
        return done

    def _supplied(self) -> dict[str, tf.Tensor]:
        supplied = {"learning_rate": self.rate_at(self.iterations)}
        if self._state.spec.reads_more_than_the_rate:
            supplied["global_step"] = tf.convert_to_tensor(self.iterations)
        return supplied

    # Between epochs

    @property
    def acts_between_epochs(self) -> bool:
        return self._accumulates or bool(self._average_slot) or bool(self._logged())

    def _logged(self) -> dict[str, tf.Variable]:
        """Those of the metrics that tell something under these options."""
        metrics = self._step.counters.metrics
        is_telling = {
            "loss_scale": self.options.loss_scale is not None,
            "skipped_steps": "consecutive_skipped_steps" in metrics,
            "gradient_norm": "gradient_norm" in metrics,
        }
        return {name: metrics[name] for name in is_telling if is_telling[name]}

    def logs(self) -> dict[str, float]:
        return {name: read(variable).item() for name, variable in self._logged().items()}

    def apply_pending(self, strategy: tf.distribute.Strategy) -> None:
        """Make an update from the batches that have not filled a window."""
        pending = sum(int(read(seen)) for seen in self._step.windows.counts_of(self._last_weights))
        if not pending:
            return

        def update() -> Any:
            context = find_context(self.options, in_keras=True)
            return applying.apply_pending(self._state, self._last_weights, self._supplied(), self.iterations, context)

        def replicas() -> tf.Tensor:
            return targets.current().replica_count()

        with strategy.scope():
            if session():
                session().run(update())
            elif not under_an_ipu_strategy():
                strategy.run(update)
            elif strategy.run(tf.function(replicas, autograph=False)) == 1:
                strategy.run(tf.function(lambda: [update()][:0], autograph=False))
            else:  # Another program would see only the first replica's sums.
                raise ConfigError(
                    f"fit has ended with {pending} of {self.options.gradient_accumulation_count} batches accumulated "
                    "on each replica, which cannot be applied. Train on a multiple of gradient_accumulation_count "
                    "batches per replica, as with steps_per_epoch.",
                    key="gradient_accumulation_count",
                )

    def hand_out_averages(self) -> None:
        if self._average_slot:
            handing_out.hand_out(self._averages(), self._average_slot, self._checksum, session())

    def take_back_weights(self, model: Any = None) -> None:
        """Keras 2 raises if a model is asked for its weights before it has any, so this asks only if it must."""
        if self._average_slot and handing_out.is_handed_out(self._checksum, session()):
            self.saved.build(model.trainable_weights if model else ())  # A loaded state may still wait for them.
            handing_out.take_back(self._averages(), self._average_slot, self._checksum, session())

    def _averages(self) -> handing_out.Pairs:
        return self._state.averages(None, str(self._average_slot))

    def get_config(self) -> dict[str, Any]:
        config = self._state.spec.to_config()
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
