"""Finding a model's weights in a checkpoint that calls them otherwise."""

from __future__ import annotations

import re
from typing import Callable, Collection, Mapping, Sequence

import tensorflow as tf

from ipu_optim.state import variables

_Parts = Sequence[str]


def stored_names(weights: Mapping[str, tf.Variable], stored: Collection[str], order: Sequence[str]) -> dict[str, str]:
    """Return the name that a checkpoint has for each of the `named` weights, or their own if it lacks any of them.

    `order` lists the stored names as the model first used them, if the checkpoint tells.
    """
    own = {name: name for name in weights}
    if own.keys() <= set(stored):
        return own
    # Other programs, and earlier releases, store a Keras 3 weight by TensorFlow's name, which many may share.
    by_tensorflow = list(variables.named(weights.values(), variables.tensorflow_name_of))
    left_out = {_unnumbered(name, stored)[0] for name in set(stored).difference(by_tensorflow)}
    if set(by_tensorflow) <= set(stored) and left_out.isdisjoint(by_tensorflow):
        return dict(zip(weights, by_tensorflow))
    if len(stored) != len(own):
        return own
    # Keras 2 leaves some layers out of a name, such as a Sequential, or a layer whose build() was called directly.
    ours = {name: _parts(name, own) for name in own}
    theirs = {name: _parts(name, stored) for name in order or sorted(stored, key=lambda n: _unnumbered(n, stored))}
    return (
        _paired(ours, theirs, _abridges, in_order=bool(order))
        or _paired(ours, theirs, lambda our, their: _abridges(their, our), in_order=bool(order))
        or own
    )


def _paired(
    ours: Mapping[str, _Parts], theirs: Mapping[str, _Parts], fits: Callable[[_Parts, _Parts], bool], in_order: bool
) -> dict[str, str] | None:
    """Give each of our names the first of theirs that fits. Unless theirs are in order, it must be beyond doubt."""
    pairs, left = {}, dict(theirs)
    for name, parts in ours.items():
        fitting = [other for other in left if fits(parts, left[other])]
        if not fitting or not (in_order or all(left[other] == left[fitting[0]] for other in fitting)):
            return None
        pairs[name] = fitting[0]
        del left[fitting[0]]
    return pairs


def _abridges(short: _Parts, full: _Parts) -> bool:
    layers = iter(full[:-1])
    return short[-1] == full[-1] and all(layer in layers for layer in short[:-1])


def _parts(name: str, names: Collection[str]) -> _Parts:
    """Keras 2 numbers the cells of recurrent layers, and Keras 3 does not."""
    return re.sub(r"_cell_\d+/", "_cell/", _unnumbered(name, names)[0]).split("/")


def _unnumbered(name: str, names: Collection[str]) -> tuple[str, int]:
    """Split off the number that `named` has given, if it has."""
    base, _, number = name.rpartition("_")
    return (base, int(number)) if number.isdecimal() and base in names else (name, 0)
