"""The kernels behind the norms and the recurrent layers of Graphcore's addons.

Each computes in float32 and rounds its results once. The arguments that tune Poplar change nothing, and the last
result of a recurrent kernel, which only its backward pass reads on an IPU, is None.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf

from ipu_optim.cpu._engine import fused
from ipu_optim.cpu._engine.grouping import Grouping
from ipu_optim.cpu.ops import nn_ops

_ACTIVATIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "tanh": tf.tanh,
    "relu": tf.nn.relu,
    "softmax": tf.nn.softmax,
    "sigmoid": tf.sigmoid,
    "hard_sigmoid": nn_ops.hard_sigmoid,
}


def popnn_group_norm_training(
    inputs: Any,
    gamma: Any,
    beta: Any,
    data_format: str,
    epsilon: float,
    num_groups: int,
    strided_channel_grouping: bool = True,
    name: str | None = None,
) -> tuple[tf.Tensor, ...]:
    """Return the normalized inputs, and the results of `popnn_group_norm_statistics`."""
    dtype, (gamma, beta) = _operands(inputs, gamma=gamma, beta=beta)
    grouping = _grouping(inputs, data_format, num_groups, strided_channel_grouping)
    statistics = grouping.statistics(epsilon)
    return grouping.normalized(gamma, beta, *statistics), *(fused.result(each, dtype) for each in statistics)


def popnn_group_norm_statistics(
    inputs: Any,
    data_format: str,
    epsilon: float,
    num_groups: int,
    strided_channel_grouping: bool = True,
    name: str | None = None,
) -> tuple[tf.Tensor, ...]:
    """Return the mean and the inverse standard deviation of each example's groups."""
    dtype, _ = _operands(inputs)
    statistics = _grouping(inputs, data_format, num_groups, strided_channel_grouping).statistics(epsilon)
    return tuple(fused.result(each, dtype) for each in statistics)


def popnn_group_norm_inference(
    inputs: Any,
    gamma: Any,
    beta: Any,
    mean: Any,
    inv_std_dev: Any,
    data_format: str,
    epsilon: float,
    num_groups: int,
    strided_channel_grouping: bool = True,
    name: str | None = None,
) -> tf.Tensor:
    _, operands = _operands(inputs, gamma=gamma, beta=beta, mean=mean, inv_std_dev=inv_std_dev)
    return _grouping(inputs, data_format, num_groups, strided_channel_grouping).normalized(*operands)


def popnn_lstm_layer(
    inputs: Any,
    input_h_state: Any,
    input_c_state: Any,
    kernel: Any,
    biases: Any,
    activation: str,
    recurrent_activation: str,
    num_channels: int,
    is_training: bool,
    *,
    seq_len: Any = None,
    **_tuning: Any,
) -> tuple[tf.Tensor, tf.Tensor, None]:
    """Return each step's output and the last cell state, for `inputs` of `[time, batch, features]`.

    `kernel` has the inputs' rows above the state's. The gates are input, forget, candidate and output, as in Keras.
    """
    dtype, (h, c, kernel, biases) = _operands(inputs, h=input_h_state, c=input_c_state, kernel=kernel, biases=biases)
    squash, gate = _ACTIVATIONS[activation], _ACTIVATIONS[recurrent_activation]
    projected, recurrent = _projected(inputs, kernel, biases, num_channels)

    def cell(h: tf.Tensor, c: tf.Tensor, x: tf.Tensor) -> list[tf.Tensor]:
        admit, keep, candidate, show = tf.split(x + h @ recurrent, 4, -1)
        c = gate(keep) * c + gate(admit) * squash(candidate)
        return [gate(show) * squash(c), c]

    outputs, cells = _over_time(cell, [h, c], [projected], seq_len)
    return fused.result(outputs, dtype), fused.result(cells[-1], dtype), None


def popnn_gru_layer(
    inputs: Any,
    initial_state: Any,
    kernel: Any,
    biases: Any,
    activation: str,
    recurrent_activation: str,
    num_channels: int,
    is_training: bool,
    *,
    reset_after: bool = False,
    seq_len: Any = None,
    att_score: Any = None,
    **_tuning: Any,
) -> tuple[tf.Tensor, None]:
    """Return each step's output. The gates are update, reset and candidate, as in Keras.

    With `reset_after`, each gate has a second bias for the state. One minus `att_score` multiplies the update gate.
    """
    dtype, (h, kernel, biases) = _operands(inputs, initial_state=initial_state, kernel=kernel, biases=biases)
    squash, gate = _ACTIVATIONS[activation], _ACTIVATIONS[recurrent_activation]
    projected, recurrent = _projected(inputs, kernel, biases[:, 0] if reset_after else biases, num_channels)
    for_gates, for_candidate = tf.split(recurrent, [2 * num_channels, num_channels], -1)
    state_biases = tf.unstack(biases[:, 1]) if reset_after else [0.0] * 3

    def cell(h: tf.Tensor, x: tf.Tensor, *attention: tf.Tensor) -> list[tf.Tensor]:
        *gates, candidate = tf.split(x, 3, -1)
        keep, reset = (gate(a + b + c) for a, b, c in zip(gates, tf.split(h @ for_gates, 2, -1), state_biases))
        candidate += reset * (h @ for_candidate + state_biases[2]) if reset_after else (reset * h) @ for_candidate
        keep = keep * (1 - attention[0][:, None]) if attention else keep
        return [keep * h + (1 - keep) * squash(candidate)]

    (outputs,) = _over_time(cell, [h], [projected] + ([] if att_score is None else [fused.wide(att_score)]), seq_len)
    return fused.result(outputs, dtype), None


popnn_dynamic_lstm_layer = popnn_lstm_layer
popnn_dynamic_gru_layer = popnn_augru_layer = popnn_gru_layer


def _operands(inputs: Any, **others: Any) -> tuple[tf.DType, list[tf.Tensor]]:
    """Return the dtype of `inputs`, and in float32 the other operands, which must have it too."""
    dtype = tf.convert_to_tensor(inputs).dtype
    if dtype not in (tf.float16, tf.float32):
        raise TypeError(f"inputs are {dtype.name}, but Graphcore's kernels take float16 or float32. Cast them.")
    tensors = {key: tf.convert_to_tensor(value, dtype_hint=dtype) for key, value in others.items()}
    for key, tensor in tensors.items():
        if tensor.dtype != dtype:
            raise TypeError(f"{key} is {tensor.dtype.name} and inputs are {dtype.name}. Give the layer the same dtype.")
    return dtype, [fused.wide(tensor) for tensor in tensors.values()]


def _grouping(inputs: Any, data_format: str, groups: int, strided: bool) -> Grouping:
    inputs = tf.convert_to_tensor(inputs)
    return Grouping(inputs, {"NCHW": 1, "NHWC": inputs.shape.rank - 1}[data_format], groups, strided=strided)


def _projected(inputs: Any, kernel: tf.Tensor, biases: tf.Tensor, units: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Return what the inputs add to the gates, for all steps in one product, and the rows for the state."""
    return tf.tensordot(fused.wide(inputs), kernel[:-units], 1) + tf.reshape(biases, [-1]), kernel[-units:]


def _over_time(
    cell: Callable[..., list[tf.Tensor]], state: list[tf.Tensor], inputs: Sequence[tf.Tensor], lengths: Any
) -> list[tf.Tensor]:
    """Return the states of all steps. Past a sequence's length they stand still, and the first, its output, is 0."""
    if lengths is None:
        return tf.scan(lambda old, x: cell(*old, *x), list(inputs), state)
    running = (tf.range(tf.shape(inputs[0])[0])[:, None] < tf.cast(lengths, tf.int32))[..., None]

    def step(old: list[tf.Tensor], x: list[tf.Tensor]) -> list[tf.Tensor]:
        return [tf.where(x[0], new, kept) for new, kept in zip(cell(*old, *x[1:]), old)]

    outputs, *others = tf.scan(step, [running, *inputs], state)
    return [tf.where(running, outputs, 0.0), *others]
