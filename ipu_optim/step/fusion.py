"""Compiling the update of a large weight with XLA, where it runs on the host's CPU.

The formula is the same, but it then makes no temporary copies. Compiling small weights too would cost more time
than it saves, and on an IPU everything is compiled already.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Callable

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.step.rule import UpdateRule
from ipu_optim.targets import Target

_LARGE = 2**20

Preparation = Callable[[tf.Tensor, tf.Variable], tf.Tensor]


def is_possible(target: Target) -> bool:
    return not target.is_ipu and _compat.has_xla()


def deferred(rule: tf.compat.v1.train.Optimizer, prepare: Preparation) -> Preparation:
    """Make the rule compile each large weight's update together with `prepare`. Returns what is left to prepare."""
    if not isinstance(rule, UpdateRule):  # A stock optimizer may use ops that XLA lacks.
        return prepare

    def compile_if_large(apply: _compat.WeightUpdate, gradient: tf.Tensor, weight: tf.Variable) -> Any:
        def update(scaled: tf.Tensor) -> tf.Tensor:
            apply(prepare(scaled, weight), weight)
            return tf.constant(True)

        if not _is_large(weight):
            return apply(gradient, weight)
        return tf.group(tf.function(update, jit_compile=True, autograph=False)(gradient))

    _compat.wrap_weight_update(rule, lambda apply: functools.partial(compile_if_large, apply))
    return lambda gradient, weight: gradient if _is_large(weight) else prepare(gradient, weight)


def _is_large(weight: tf.Variable) -> bool:
    return math.prod(weight.shape) >= _LARGE
