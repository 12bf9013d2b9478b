"""Group, layer and instance norms, which create `beta` and `gamma` with `get_variable`.

Statistics are taken per example over *all* other axes. So `layer_norm` of `[batch, time, channels]` spans time
as well as channels, unlike the layer norm of Keras.
"""

from __future__ import annotations

import functools
from typing import Any, Mapping

import tensorflow as tf

from ipu_optim.cpu._engine import markers

_v1 = tf.compat.v1


def _normalize(
    kind: str,
    groups: int | None,
    strided: bool,
    inputs: tf.Tensor,
    channels_axis: int = -1,
    center: bool = True,
    scale: bool = True,
    epsilon: float = 1.53e-5,
    param_initializers: Mapping[str, Any] | None = None,
    reuse: Any = None,
    variables_collections: Any = None,
    training: bool = True,
    trainable: bool = True,
    scope: Any = None,
) -> tf.Tensor:
    inputs = tf.convert_to_tensor(inputs)
    rank = inputs.shape.rank or 0
    axis = channels_axis + rank if channels_axis < 0 else channels_axis
    if rank < 2 or axis not in (1, rank - 1) or inputs.shape.as_list()[axis] is None:
        raise ValueError(f"channels_axis is {channels_axis} in {inputs.shape}: give 1 or the last, of known size.")
    channels = inputs.shape.as_list()[axis]
    groups = channels if groups is None else groups
    if groups < 1 or channels % groups:
        raise ValueError(f"groups is {groups}: give a divisor of the {channels} channels.")

    def parameter(name: str, default: Any) -> tf.Tensor:
        collections = variables_collections
        variable = _v1.get_variable(
            name,
            [channels],
            inputs.dtype,
            (param_initializers or {}).get(name, default),
            trainable=trainable,
            collections=collections.get(name) if isinstance(collections, dict) else collections,
        )
        return tf.cast(variable, tf.float32)

    with _v1.variable_scope(scope, kind, [inputs], reuse=reuse):
        beta = parameter("beta", _v1.zeros_initializer()) if center else 0.0
        gamma = parameter("gamma", _v1.ones_initializer()) if scale else 1.0
        x = tf.transpose(inputs, [0, *range(2, rank), 1]) if axis < rank - 1 else inputs
        split = [channels // groups, groups] if strided else [groups, channels // groups]
        grouped = tf.reshape(markers.lone_cast(x, tf.float32), [tf.shape(x)[0], -1, *split])
        mean, variance = tf.nn.moments(grouped, [1, 2 if strided else 3], keepdims=True)
        y = tf.reshape((grouped - mean) * tf.math.rsqrt(variance + epsilon), tf.shape(x)) * gamma + beta
        y = tf.transpose(y, [0, rank - 1, *range(1, rank - 1)]) if axis < rank - 1 else y
        return tf.ensure_shape(markers.lone_cast(y, inputs.dtype), inputs.shape)


layer_norm = functools.partial(_normalize, "LayerNorm", 1, False)
instance_norm = functools.partial(_normalize, "InstanceNorm", None, False)


def group_norm(
    inputs: tf.Tensor, groups: int = 2, *args: Any, strided_channel_grouping: bool = True, **kwargs: Any
) -> tf.Tensor:
    """Takes `layer_norm`'s arguments too. Channel `c` is in group `c % groups`, unless that is turned off."""
    return _normalize("GroupNorm", groups, strided_channel_grouping, inputs, *args, **kwargs)
