"""Group, layer and instance norms, which create `beta` and `gamma` with `get_variable`.

Statistics are taken per example over *all* other axes. So `layer_norm` of `[batch, time, channels]` spans time
as well as channels, unlike the layer norm of Keras.
"""

from __future__ import annotations

import functools
from typing import Any, Mapping

import tensorflow as tf

from ipu_optim.cpu._engine.grouping import Grouping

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
    grouping = Grouping(inputs, axis, groups, strided=strided)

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
        return grouping.normalized(gamma, beta, *grouping.statistics(epsilon))


layer_norm = functools.partial(_normalize, "LayerNorm", 1, False)
instance_norm = functools.partial(_normalize, "InstanceNorm", None, False)


def group_norm(
    inputs: tf.Tensor, groups: int = 2, *args: Any, strided_channel_grouping: bool = True, **kwargs: Any
) -> tf.Tensor:
    """Takes `layer_norm`'s arguments too. Channel `c` is in group `c % groups`, unless that is turned off."""
    return _normalize("GroupNorm", groups, strided_channel_grouping, inputs, *args, **kwargs)
