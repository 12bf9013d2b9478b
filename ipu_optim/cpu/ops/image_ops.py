"""Preparing images on the device."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim.cpu._engine import fused, markers, program


def normalise_image(
    image: tf.Tensor, channel_offsets: Any, channel_scales: Any, scale: float = 1, name: str | None = None
) -> tf.Tensor:
    """Return `(image * scale - channel_offsets) * channel_scales`, with a fourth channel of zeros.

    The three channels are the last axis. A uint8 image becomes float16.
    """
    image = tf.convert_to_tensor(image)
    if image.dtype not in (tf.uint8, tf.float16, tf.float32):
        raise TypeError(f"The image is {image.dtype.name}. Cast it to uint8, float16 or float32.")
    dtype = tf.float16 if image.dtype == tf.uint8 else image.dtype
    image, offsets, scales = (fused.wide(tf.cast(x, dtype)) for x in (image, channel_offsets, channel_scales))
    if image.shape[-1] != 3 or offsets.shape != [3] or scales.shape != [3]:
        message = (
            f"The image is {image.shape}, channel_offsets {offsets.shape} and channel_scales {scales.shape}: "
            "give three channels, on the last axis."
        )
        if not program.is_tracing():
            raise tf.errors.InvalidArgumentError(None, None, message)
        markers.declare(refusal=["InvalidArgumentError", message])
        return tf.zeros([*image.shape[:-1], 4], dtype)
    padding = [[0, 0]] * (image.shape.rank - 1) + [[0, 1]]
    return tf.pad(fused.result((image * scale - offsets) * scales, dtype), padding, name=name)
