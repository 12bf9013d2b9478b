"""The pieces of Keras's `fit`, `evaluate` and `predict`. Importing this module imports Keras."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager, Mapping, NamedTuple

import tensorflow as tf
from tensorflow.python.ops import summary_ops_v2

from ipu_optim._compat.keras import IS_KERAS_3, inside, keras
from ipu_optim._compat.variables import unwrap

_IS_2_6 = not hasattr(keras.Model, "compute_loss")
_data = inside("trainers.data_adapters" if IS_KERAS_3 else "engine.data_adapter")


class Batches(NamedTuple):
    dataset: tf.data.Dataset
    """Of arrays, it holds all epochs."""
    per_epoch: int | None
    size: int | None
    has_partial: bool
    is_read_whole: bool

    def should_recreate_iterator(self) -> bool:
        """Whether each epoch reads the dataset from its start, as Keras 2's adapters decide it."""
        return self.is_read_whole


def batches_of(x: Any, y: Any, epochs: int, steps: int | None, **options: Any) -> Batches | None:
    """Batch arrays, or take a dataset. Return None for what only Python can read, which is left untouched.

    `options` are `sample_weight`, `batch_size`, `shuffle` and `class_weight`.
    """
    is_dataset = isinstance(x, tf.data.Dataset)
    if IS_KERAS_3:
        if not (is_dataset or _data.array_data_adapter.can_convert_arrays((x, y))):
            return None
        adapter = _data.get_data_adapter(x, y, steps_per_epoch=steps, **options)
        dataset = adapter.get_tf_dataset() if is_dataset else adapter.get_tf_dataset().repeat(epochs)
        count, size, has_partial = adapter.num_batches, adapter.batch_size, adapter.has_partial_batch
    else:
        kind = _data.select_data_adapter(x, y)
        if not is_dataset and not issubclass(kind, (_data.TensorLikeDataAdapter, _data.ListsOfScalarsDataAdapter)):
            return None
        class_weight, options["sample_weights"] = options.pop("class_weight"), options.pop("sample_weight")
        adapter = kind(x, y, steps=steps, epochs=epochs, **options)
        dataset = adapter.get_dataset()
        if class_weight:
            dataset = dataset.map(_data._make_class_weight_map_fn(class_weight))
        count, size, has_partial = adapter.get_size(), adapter.batch_size(), adapter.has_partial_batch()
    if is_dataset:
        count = int(x.cardinality()) if x.cardinality() >= 0 else None
    return Batches(dataset, count, size, bool(has_partial), is_dataset and steps in (None, count))


def casts_inputs() -> bool:
    """Whether layers cast their inputs, which in Keras 2 `disable_v2_dtype_behavior` turns off."""
    return IS_KERAS_3 or bool(inside("engine.base_layer_utils").v2_dtype_behavior_enabled())


def split_for_validation(arrays: Any, fraction: float) -> Any:
    module = inside("trainers.data_adapters.array_slicing") if IS_KERAS_3 else _data
    return module.train_validation_split(arrays, validation_split=fraction)


def unpacked(data: Any) -> tuple[Any, Any, Any]:
    """Return the inputs, targets and sample weights of one batch, as `train_step` sees them."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(_data.expand_1d(data) if _IS_2_6 else data)
    return x, y, sample_weight


def forward(model: Any, x: Any, training: bool) -> Any:
    return model(x) if IS_KERAS_3 and not model._call_has_training_arg else model(x, training=training)


def loss_and_logs(model: Any, x: Any, y: Any, predicted: Any, weight: Any, training: bool) -> tuple[Any, Any]:
    """Return the loss of a batch, and update the metrics. Of `x`, Keras itself needs only the batch size."""
    if _IS_2_6:
        loss = model.compiled_loss(y, predicted, weight, regularization_losses=model.losses)
        model.compiled_metrics.update_state(y, predicted, weight)
        logs: dict[str, Any] = {}
        for metric in model.metrics:
            result = metric.result()
            logs.update(result if isinstance(result, dict) else {metric.name: result})
        return loss, logs
    if IS_KERAS_3:
        loss = model._compute_loss(x=x, y=y, y_pred=predicted, sample_weight=weight, training=training)
        whole = loss * tf.distribute.get_strategy().num_replicas_in_sync
        model._loss_tracker.update_state(whole, sample_weight=tf.nest.flatten(x)[0].shape[0])
    else:
        loss = model.compute_loss(x, y, predicted, weight)
        if training:
            model._validate_target_and_loss(y, loss)
    return loss, model.compute_metrics(x, y, predicted, weight)


def metric_variables(model: Any) -> list[tf.Variable]:
    found = [unwrap(variable) for metric in model.metrics for variable in metric.variables]
    return list({id(variable): variable for variable in found}.values())


def check_compiled(model: Any, method: str) -> None:
    if IS_KERAS_3:
        model._assert_compile_called(method)
    else:
        model._assert_compile_was_called()


def build_compiled_parts(model: Any, batch_spec: Any) -> None:
    """Create the variables of the loss, the metrics and the optimizer, which Keras 2 does as it traces."""
    if IS_KERAS_3:
        model._symbolic_build(data_batch=batch_spec)


def trainable_as_compiled(model: Any) -> ContextManager[Any]:
    if IS_KERAS_3:
        return contextlib.nullcontext()
    return inside("engine.training_utils").RespectCompiledTrainableState(model)


def step_counter(model: Any, kind: str) -> tf.Variable | None:
    """Return the variable from which Keras 2's TensorBoard callback reads the step of `train`, `test` or `predict`."""
    return getattr(model, f"_{kind}_counter", None)


def first_epoch(model: Any, asked: int) -> int:
    """Keras 3's `BackupAndRestore` callback may have changed it. Keras 2's refuses an `IPUStrategy`."""
    return int(model._initial_epoch or asked) if IS_KERAS_3 else asked


def validates_after(model: Any, epoch: int, frequency: Any) -> bool:
    return bool(model._should_eval(epoch, frequency))


def write_batch_summaries(logs: Mapping[str, Any], step: int) -> None:
    """Later versions of Keras leave this to the TensorBoard callback."""
    if _IS_2_6:
        inside("engine.training").write_scalar_summaries(logs, step)


def summary_carrier() -> Callable[[], None]:
    """Return what gives another thread this one's summary writer, which Keras 3's TensorBoard swaps at each batch."""
    writer = summary_ops_v2._summary_state.writer if IS_KERAS_3 else None
    return lambda: setattr(summary_ops_v2._summary_state, "writer", writer)


def in_order(model: Any, logs: Mapping[str, Any]) -> Any:
    """Return logs as `evaluate` does without `return_dict`."""
    if IS_KERAS_3:
        return model._flatten_metrics_in_order(logs)
    return inside("engine.training").flatten_metrics_in_order(logs, model.metrics_names)


def innermost(optimizer: Any) -> Any:
    """Return the optimizer inside a `LossScaleOptimizer`, and any other as it is."""
    return getattr(optimizer, "inner_optimizer", None) or optimizer
