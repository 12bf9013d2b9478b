"""What Keras knows of a variable and TensorFlow does not: that it is frozen, and, in Keras 3, its constraint.

A variable does not refer to the Keras object that holds it, so the garbage collector is asked, once per variable.
"""

from __future__ import annotations

import gc
import sys
import weakref
from typing import Any, Callable, Iterable, Sequence

import tensorflow as tf

from ipu_optim._compat.distribute import primary
from ipu_optim._compat.variables import without_keras

_owners: dict[int, list[weakref.ref[Any]]] = {}
"""By a variable's id, the Keras 3 variables or the Keras 2 layers that hold it."""


def unfrozen(variables: Sequence[tf.Variable]) -> list[tf.Variable]:
    """Return those that Keras would train too. One that several layers share trains if any of them does."""
    pairs = zip(variables, _owners_of(variables))
    return [v for v, owners in pairs if v.trainable and (not owners or any(each.trainable for each in owners))]


def keras_constraints(variables: Sequence[tf.Variable]) -> list[Callable[[tf.Tensor], tf.Tensor] | None]:
    """Return for each variable the constraint that only its Keras 3 variable has, or None."""
    kind = _keras_3_variable()
    if kind is None:
        return [None] * len(variables)
    return [next((o.constraint for o in owners if isinstance(o, kind)), None) for owners in _owners_of(variables)]


def note_owners(keras_3_variables: Iterable[Any]) -> None:
    """Spare the search where the owners are at hand."""
    for owner in keras_3_variables:
        _entry(primary(without_keras(owner)))[:] = [weakref.ref(owner)]


def _entry(variable: tf.Variable) -> list[weakref.ref[Any]]:
    if id(variable) not in _owners:
        weakref.finalize(variable, _owners.pop, id(variable))
    return _owners.setdefault(id(variable), [])


def _owners_of(variables: Sequence[tf.Variable]) -> list[list[Any]]:
    plain = [primary(without_keras(variable)) for variable in variables]
    new = {id(variable): _entry(variable) for variable in plain if id(variable) not in _owners}
    for owner, held in _holdings() if new else ():
        new.get(id(primary(held)), []).append(weakref.ref(owner))
    return [[owner for owner in (ref() for ref in _owners[id(v)]) if owner is not None] for v in plain]


def _holdings() -> Iterable[tuple[Any, Any]]:
    """Yield each owner in the process with each variable that it holds. This imports no Keras."""
    for variable in _instances(_keras_3_variable()):
        yield variable, without_keras(variable)
    for name in "keras.engine.base_layer", "keras.src.engine.base_layer", "tf_keras.src.engine.base_layer":
        for layer in _instances(getattr(sys.modules.get(name), "Layer", None)):
            yield from ((layer, without_keras(weight)) for weight in vars(layer).get("_trainable_weights", ()))


def _keras_3_variable() -> Any:
    return getattr(sys.modules.get("keras"), "Variable", None)


def _instances(base: type | None) -> list[Any]:
    if base is None:
        return []
    classes = [base]
    for each in classes:
        classes += each.__subclasses__()
    # Not gc.get_objects(): holding a tuple that another thread is still building makes that thread fail.
    return [each for each in gc.get_referrers(*classes) if issubclass(type(each), base)]
