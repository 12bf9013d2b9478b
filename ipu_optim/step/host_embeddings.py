"""A host embedding trains itself as its lookup is differentiated, so no step can take a factor out of its gradient."""

from __future__ import annotations

from typing import Iterable

import tensorflow as tf

from ipu_optim.errors import ConfigError
from ipu_optim.spec.options import Options
from ipu_optim.state.variables import tensorflow_name_of

_SUFFIX = "/__dummy"
"""Each table that trains adds a scalar of this name to the weights, in the SDK and on the fallback."""


def check_factors(weights: Iterable[tf.Variable], options: Options) -> None:
    """Refuse to multiply the loss if a table trains on it. Such a table exists only in graph mode."""
    if tf.executing_eagerly() or not (options.scales_loss or options.weighted):
        return
    tables = ", ".join(name[: -len(_SUFFIX)] for name in map(tensorflow_name_of, weights) if name.endswith(_SUFFIX))
    if tables:
        factor, option = "the loss scale", "loss_scale"
        if options.weighted:
            factor, option = "each micro-batch's weight", "the output 'weight'"
        raise ConfigError(
            f"The host embedding {tables} trains itself, outside the optimizer, so its step would be multiplied by "
            f"{factor}. Remove {option}, or keep the table in a variable and use embedding_ops.embedding_lookup."
        )
