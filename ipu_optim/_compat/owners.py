"""What Keras knows of a variable and TensorFlow does not: that it is frozen, and, in Keras 3, its constraint and path.

A variable does not refer to its owner, which is a Keras 2 layer or a Keras 3 variable, and an owner that was made
inside a stage may be gone by the time of the update. So the owners' classes are watched: each new owner is noted,
and leaves what it knew with its variables when it is freed. The garbage collector is asked only once per class,
for the owners that are older than the watch. This imports no Keras.
"""

from __future__ import annotations

import functools
import re
import sys
import weakref
from typing import Any, Callable, Iterable, NamedTuple, Sequence

import tensorflow as tf

from ipu_optim._compat.collector import referrers_of
from ipu_optim._compat.variables import unwrap

_LAYER_MODULES = [
    f"{keras}.engine.base_layer" for keras in ("keras", "keras.src", "tf_keras.src", "tensorflow.python.keras")
]
_LIVING, _FREED = "_ipu_optim_owners", "_ipu_optim_freed_owners"
"""Attributes of a variable: weak references to the owners that it was found to have, and notes from freed ones."""
_PATH = "_ipu_optim_path"
"""The attribute of a variable that holds its Keras 3 path."""

_watched: dict[type, bool] = {}
"""For each class, whether `gc.freeze()` may have hidden some of its older instances."""
_living: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_unread: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The owners that have not been asked for their path yet."""


class _Note(NamedTuple):
    trainable: bool
    constraint: Callable[[tf.Tensor], tf.Tensor] | None


def unfrozen(variables: Sequence[tf.Variable]) -> list[tf.Variable]:
    """Return those that Keras would train too. One that several layers share trains if any of them does."""
    pairs = zip(variables, _notes_on(variables))
    return [v for v, notes in pairs if v.trainable and (not notes or any(note.trainable for note in notes))]


def keras_constraints(variables: Sequence[tf.Variable]) -> list[Callable[[tf.Tensor], tf.Tensor] | None]:
    """Return for each variable the constraint that only its Keras 3 variable has, or None."""
    return [next((note.constraint for note in notes if note.constraint), None) for notes in _notes_on(variables)]


def keras_path(variable: tf.Variable) -> str | None:
    """Return the path that Keras 3 has for a variable, such as `block/norm/gamma`, or None.

    TensorFlow's name for it leaves out the layers that were built while the outermost one ran: `block/gamma`.
    """
    watch_owners()
    for owner in [reference() for reference in _unread.valuerefs()]:
        if owner is not None and vars(owner).get("_value", True) is not None:  # Else its variable is still to come.
            _leave_path(owner)
            _unread.pop(id(owner), None)
    return vars(unwrap(variable)).get(_PATH)


def share_keras_path(variable: tf.Variable, copy: tf.Variable) -> None:
    setattr(copy, _PATH, keras_path(variable))


def of_unknown_owner(variables: Sequence[tf.Variable]) -> list[tf.Variable]:
    """Return those whose owner, if they have one, `gc.freeze()` has hidden."""
    orphans = [variable for variable, notes in zip(variables, _notes_on(variables)) if not notes]
    if not (orphans and any(_watched.values())):
        return []
    unseen = [variable for variable in map(unwrap, orphans) if not hasattr(variable, "_ipu_optim_hidden")]
    visible = set(map(id, referrers_of(*{type(variable) for variable in unseen}))) if unseen else ()
    for variable in unseen:
        variable._ipu_optim_hidden = id(variable) not in visible
    return [variable for variable in orphans if unwrap(variable)._ipu_optim_hidden]


def note_owners(variables: Iterable[Any]) -> None:
    """Take note of the Keras 3 variables among these, which might be hidden otherwise."""
    for owner in variables:
        if isinstance(owner, _keras_3_variable() or ()):
            setattr(unwrap(owner), _LIVING, [weakref.ref(owner)])
            _leave_path(owner)


def watch_owners() -> None:
    """Start to watch the classes of each Keras that has been imported."""
    layers = [getattr(sys.modules.get(name), "Layer", None) for name in _LAYER_MODULES]
    unwatched: set[Any] = {_keras_3_variable(), *layers} - {None, *_watched}
    classes = list(unwatched)
    for each in classes:
        classes += each.__subclasses__()
    for cls in unwatched:
        _note_new_instances(cls)
        cls.__del__ = _leave_notes
    # Not gc.get_objects(): holding a tuple that another thread is still building makes that thread fail.
    found = referrers_of(*(cls.__mro__ for cls in unwatched), *classes) if unwatched else []
    for cls in unwatched:
        for owners in _living, _unread:
            owners.update((id(each), each) for each in found if issubclass(type(each), cls))
        _watched[cls] = not any(each is cls for each in found)  # A class that is younger than the freeze hides none.


def _keras_3_variable() -> type | None:
    return vars(sys.modules.get("keras", sys)).get("Variable")


def _note_new_instances(cls: Any) -> None:
    """Not through `__init__`, which a copy does not call, and whose signature Keras reads."""
    new, is_plain = cls.__new__, cls.__new__ is object.__new__

    @functools.wraps(cls.__init__ if is_plain else new)
    def noting(subclass: type, *args: Any, **kwargs: Any) -> Any:
        owner = new(subclass) if is_plain else new(subclass, *args, **kwargs)
        _living[id(owner)] = _unread[id(owner)] = owner
        return owner

    cls.__new__ = staticmethod(noting)


def _held_by(owner: Any) -> list[tf.Variable]:
    members = vars(owner)
    held = map(unwrap, members["_trainable_weights"] if "_trainable_weights" in members else [members.get("_value")])
    return [variable for variable in held if isinstance(variable, tf.Variable)]


def _note_of(owner: Any) -> _Note:
    members = vars(owner)
    return _Note(
        bool(members.get("_trainable", True)), None if "_trainable_weights" in members else members.get("_constraint")
    )


def _leave_notes(owner: Any, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    for variable in () if finalizing() else _held_by(owner):
        note = _note_of(owner)
        vars(variable).setdefault(_FREED, {})[note.trainable] = note
        _leave_path(owner)


def _leave_path(owner: Any) -> None:
    """A Keras 3 variable that only wraps an older `tf.Variable`, under another name, does not rename it."""
    members = vars(owner)
    for variable in _held_by(owner) if "_value" in members and "_path" in members else ():
        if re.sub(r"(_\d+)?:0$", "", variable.name).endswith(re.sub(r"_\d+$", "", members["_name"])):
            vars(variable).setdefault(_PATH, members["_path"])


def _notes_on(variables: Sequence[tf.Variable]) -> list[list[_Note]]:
    """Return what each variable's owners say of it now, or, once none is left, what they last said."""
    watch_owners()
    plain = [vars(unwrap(variable)) for variable in variables]
    new = {id(members): members.setdefault(_LIVING, []) for members in plain if _LIVING not in members}
    for owner in [reference() for reference in _living.valuerefs()] if new else ():
        for variable in () if owner is None else _held_by(owner):
            new.get(id(vars(variable)), []).append(weakref.ref(owner))
    owners = [[reference() for reference in members[_LIVING]] for members in plain]
    living = [[_note_of(owner) for owner in each if owner is not None] for each in owners]
    return [notes or list(members.get(_FREED, {}).values()) for notes, members in zip(living, plain)]
