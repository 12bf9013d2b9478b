"""A host embedding trains itself as its lookup is differentiated, so no step can take a factor out of its gradient."""

from __future__ import annotations

import warnings
from typing import Iterable

import tensorflow as tf

from ipu_optim.errors import ConfigError, ConfigWarning
from ipu_optim.spec.options import Options
from ipu_optim.state.variables import name_of

_SUFFIX = "/__dummy"
"""Each table that trains adds a scalar of this name to the weights, in the SDK and on the fallback."""


def check_factors(weights: Iterable[tf.Variable], options: Options) -> None:
    """Refuse a factor of the loss that changes, and name a fixed one, for which the table's rate can make up."""
    if not (options.scales_loss or options.weighted):
        return
    tables = ", ".join(name[: -len(_SUFFIX)] for name in map(name_of, weights) if name.endswith(_SUFFIX))
    if not tables:
        return
    subject = f"The host embedding {tables} trains itself, outside the optimizer, so its step is multiplied by"
    otherwise = "or keep the table in a variable and use embedding_ops.embedding_lookup."
    if options.weighted:
        raise ConfigError(f"{subject} each micro-batch's weight. Remove the output 'weight', {otherwise}")
    if not isinstance(options.loss_scale, float):
        raise ConfigError(f"{subject} a loss scale that changes. Give loss_scale a number, {otherwise}")
    warnings.warn(
        f"{subject} the loss scale. Unless you have, divide the rate of its spec by {options.loss_scale:g}.",
        ConfigWarning,
        stacklevel=2,
    )
