"""What the host must have done before a program runs, such as starting its infeed. It is checked before each run."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim.cpu._engine import host, markers, system

_known: weakref.WeakValueDictionary[str, Precondition] = weakref.WeakValueDictionary()


class Precondition:
    """`holds` takes the program's number of replicas. If it returns False, the run is a `FailedPreconditionError`."""

    def __init__(self, holds: Callable[[int], bool], message: str) -> None:
        self.holds, self.message = holds, message
        self._name = system.unique_name("precondition")
        _known[self._name] = self

    def require(self) -> None:
        """Make it one of the program that is being traced."""
        markers.declare(precondition=self._name)


def after(gate: tf.Tensor, facts: Mapping[str, Sequence[Any]], replicas: int) -> tf.Tensor:
    """Return a tensor that waits for `gate`, and raises for the first of a program's preconditions that fails."""
    required = [_known[name] for name in dict.fromkeys(facts.get("precondition", ())) if name in _known]
    if not required:
        return gate

    def first_unmet(_: Any) -> np.int32:
        return np.int32(next((index for index, each in enumerate(required) if not each.holds(replicas)), len(required)))

    failures = [functools.partial(host.fail, "FailedPreconditionError", each.message) for each in required]
    return tf.switch_case(tf.numpy_function(first_unmet, [gate], tf.int32), [*failures, lambda: tf.identity(True)])
