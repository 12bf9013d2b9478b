"""Weight decay, where the algorithm does not see to it itself."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import tensorflow as tf

from ipu_optim.spec.specification import Spec
from ipu_optim.step import patterns, rule, variables
from ipu_optim.step.rule import UpdateRule


class Decay:
    """The decay of one update. `changing` has the present values of the options that change."""

    def __init__(self, spec: Spec, rate: tf.Tensor, changing: Mapping[str, tf.Tensor]) -> None:
        options = self._options = spec.options
        self._l2 = changing.get("l2_regularization", options.l2_regularization) if options.l2_regularization else None
        self._coupled = self._share = None
        decay = changing.get("weight_decay", options.weight_decay)
        if options.weight_decay and options.decouples:
            self._share = rate * decay if options.decay_with_rate else decay
        elif options.weight_decay and not spec.algorithm.decays:
            self._coupled = decay

    def added_to(self, gradient: tf.Tensor, weight: tf.Variable) -> tf.Tensor:
        """Add the L2 terms to a true gradient."""
        coupled = self._coupled is not None and self._concerns(variables.name_of(weight))
        for factor in self._l2, self._coupled if coupled else None:
            if factor is not None:
                gradient = gradient + factor * tf.cast(weight, tf.float32)
        return gradient

    def decouple(self, optimizer: Any, weights: Sequence[tf.Variable]) -> None:
        """Take the decoupled share off these weights. Call it once their gradients are ready, before the update."""
        if self._share is None:
            return
        if isinstance(optimizer, UpdateRule):  # Inside its formula, so that a 16-bit weight is rounded only once.
            rule.amend(optimizer, lambda w, new: new - self._share * w.value if self._concerns(w.name) else new)
            return
        for weight in weights:
            if self._concerns(variables.name_of(weight)):
                weight.assign_sub(self._share * weight.read_value(), read_value=False)

    def _concerns(self, name: str) -> bool:
        return not patterns.matches(name, self._options.exclude_from_weight_decay)
