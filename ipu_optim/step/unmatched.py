"""Refusing exclusions and groups that match no weight, since a slip in one would change the update in silence."""

from __future__ import annotations

import difflib
import gc
import re
import warnings
from typing import Collection, Sequence

import tensorflow as tf

from ipu_optim import schema
from ipu_optim._compat.collector import referrers_of
from ipu_optim.errors import ConfigWarning
from ipu_optim.schema import MAY_MATCH_NOTHING
from ipu_optim.step import patterns, variables


def check(key: str, given: Sequence[str], names: Sequence[str], known: Collection[tf.Variable]) -> None:
    """Hold a list of patterns against the `names` of the weights that train. `known` variables will not join them."""
    unmatched = [pattern for pattern in given if not patterns.matching(names, pattern, key)]
    if not unmatched or MAY_MATCH_NOTHING in given:
        return
    if len(unmatched) < len(given):  # The others may be other spellings.
        missed = [name for name in names if not patterns.matches(name, given, key)]
        for pattern in unmatched:
            _warn_of_a_near_miss(key, pattern, missed)
    elif not any(patterns.matches(name, given, key) for name in _names_of_others(known)):
        problem = (
            f"it matches none of the weights, such as {', '.join(names[:5])}. Correct it or remove it. If it is for a "
            f"model that is still to be built, add the pattern {MAY_MATCH_NOTHING!r} to the list."
        )
        schema.refuse(key, list(given), problem)


def _warn_of_a_near_miss(key: str, pattern: str, missed: Sequence[str]) -> None:
    parts = {_letters(part): name for name in missed for part in name.split("/")}
    for part in difflib.get_close_matches(_letters(pattern), parts, 1, 0.75):
        message = f"{key}: {pattern!r} matches none of the weights. Was it meant for {parts[part]}?"
        warnings.warn(message, ConfigWarning, stacklevel=2)


def _letters(text: str) -> str:
    return re.sub("[^a-z]", "", text.lower())


def _names_of_others(known: Collection[tf.Variable]) -> list[str]:
    """A frozen layer or a second model may join later. TensorFlow lists no eager variables, but the collector does."""
    classes = [tf.Variable]
    for each in classes:
        classes += each.__subclasses__()
    gc.collect()
    ours = set(map(id, known))
    found = [each for each in referrers_of(*classes) if type(each) in classes and id(each) not in ours]
    return [variables.name_of(each) for each in found if hasattr(each, "name")]
