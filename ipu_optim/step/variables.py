"""Finding the variables that should train."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim._compat import unwrap
from ipu_optim.errors import ConfigError
from ipu_optim.state.variables import name_of
from ipu_optim.step import patterns


def trainable() -> list[tf.Variable]:
    """Return the trainable variables that the program has used so far, but none of a frozen Keras layer.

    Eager variables are in no collection, so inside a function they are those that its graph has read.
    """
    found = {id(v): v for v in tf.compat.v1.trainable_variables()} if _compat.root_graph() else {}
    for graph in _compat.enclosing_graphs():
        if graph.building_function:
            found.update((id(v), v) for v, _ in _compat.variables_read_by(graph))
    return unfrozen(list(found.values()))


def unfrozen(candidates: Sequence[tf.Variable]) -> list[tf.Variable]:
    """Leave out what Keras would not train, and refuse where that cannot be known."""
    kept = _compat.unfrozen(candidates)
    unknown = ", ".join(map(name_of, _compat.of_unknown_owner(kept)[:5]))
    if unknown:
        raise ConfigError(
            f"gc.freeze() was called before the first update was built, so it cannot tell whether variables such as "
            f"{unknown} belong to frozen Keras layers. Give var_list the variables that should train, or "
            "call gc.freeze() later."
        )
    return kept


def select(var_list: Any, candidates: Callable[[], Sequence[tf.Variable]]) -> list[tf.Variable]:
    """Resolve a `var_list`: nothing, variables, patterns on names, or a function that returns variables."""
    chosen = var_list() if callable(var_list) else var_list
    if chosen is None:
        return list(candidates())
    found: dict[int, tf.Variable] = {}
    _compat.note_owners(tf.nest.flatten(chosen))
    for item in tf.nest.flatten(chosen):
        if not isinstance(item, str):
            # Of a mirrored variable, each replica differentiates its own copy.
            found[id(unwrap(item))] = tf.distribute.get_strategy().extended.value_container(unwrap(item))
            continue
        offered = candidates()
        matched = set(patterns.matching([name_of(v) for v in offered], item, "var_list"))
        named = [v for v in offered if name_of(v) in matched]
        if not named:
            names = ", ".join(name_of(v) for v in offered[:20]) or "none"
            raise ValueError(f"var_list: {item!r} matches no trainable variable. The model has: {names}.")
        found.update((id(unwrap(v)), v) for v in named)
    return list(found.values())


def chosen_among(weights: Sequence[tf.Variable], var_list: Any) -> dict[int, tf.Variable]:
    """Return, by id, those of these plain variables that a `var_list` lets train."""
    chosen = {id(unwrap(weight)) for weight in select(var_list, lambda: weights)}
    return {id(weight): weight for weight in weights if id(weight) in chosen}


def is_supported(variable: tf.Variable) -> bool:
    return _compat.is_resource_variable(variable) and variable.dtype.base_dtype in (tf.float32, tf.float16, tf.bfloat16)


def check_supported(variable: tf.Variable) -> None:
    if not _compat.is_resource_variable(variable):
        raise TypeError(
            f"{getattr(variable, 'name', variable)} is not a resource variable, the only kind that an IPU has. "
            "Call tf.compat.v1.enable_resource_variables() before building the model."
        )
    if not is_supported(variable):
        raise TypeError(
            f"{name_of(variable)} is {variable.dtype.name}. Use float32, float16 or bfloat16 weights: "
            "updates are computed in float32, the widest type of an IPU."
        )
