"""Weight decay, where the algorithm does not see to it itself."""

from __future__ import annotations

from typing import Mapping, Sequence

import tensorflow as tf

from ipu_optim.spec.specification import Spec
from ipu_optim.state import variables
from ipu_optim.step import patterns
from ipu_optim.step.rule import Formula, Parameter


class Decay:
    """The decay of one update. `scheduled` has the present values of the options that change."""

    def __init__(self, spec: Spec, rate: tf.Tensor, scheduled: Mapping[str, tf.Tensor]) -> None:
        options = self._options = spec.options
        self._l2 = scheduled.get("l2_regularization", options.l2_regularization) if options.l2_regularization else None
        self._coupled = self._share = None
        decay = scheduled.get("weight_decay", options.weight_decay)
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

    def within(self, formula: Formula) -> Formula:
        """Return a rule's formula with the decoupled decay inside it, so that a 16-bit weight is rounded only once."""

        def update(w: Parameter, *slots: tf.Tensor) -> Sequence[tf.Tensor]:
            new = formula.update(w, *slots)
            decays = isinstance(new, (tuple, list)) and new and self._concerns(w.name)
            return (new[0] - self._share * w.value, *new[1:]) if decays else new

        return formula if self._share is None else formula._replace(update=update, kernel=None)

    def shrink(self, weights: Sequence[tf.Variable]) -> None:
        """Take the decoupled decay off these weights, before a stock optimizer's update."""
        for weight in () if self._share is None else weights:
            if self._concerns(variables.name_of(weight)):
                weight.assign_sub(self._share * weight.read_value(), read_value=False)

    def _concerns(self, name: str) -> bool:
        return not patterns.matches(name, self._options.exclude_from_weight_decay)
