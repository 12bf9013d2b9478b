"""Telling equal objects apart as arguments of a `tf.function`.

TensorFlow looks a trace up by `==`, and TensorFlow 2.6 has no protocol for changing that. Every version does look a
composite tensor up by its spec, so these objects are composite tensors with no components.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import composite_tensor

_numbers = itertools.count()
_alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class TracedByIdentity(composite_tensor.CompositeTensor):
    def __init__(self) -> None:
        self._identity = next(_numbers)
        _alive[self._identity] = self

    @property
    def _type_spec(self) -> tf.TypeSpec:
        return _IdentitySpec(self._identity)


class _IdentitySpec(tf.TypeSpec):
    value_type = TracedByIdentity
    _component_specs = ()

    def __init__(self, number: int) -> None:
        self._number = number

    def _serialize(self) -> tuple[int]:
        return (self._number,)

    def _to_components(self, value: Any) -> tuple[()]:
        return ()

    def _from_components(self, components: Any) -> Any:
        return _alive.get(self._number)
