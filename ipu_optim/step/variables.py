"""Finding, naming and creating variables."""

from __future__ import annotations

import contextlib
import re
from typing import Any, Callable, Iterator, Sequence

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim._compat import unwrap
from ipu_optim.errors import ConfigError
from ipu_optim.step import patterns
from ipu_optim.targets import strategy_device

MASTER_SUFFIX = "/master"
_INITIAL = "_ipu_optim_initial_value"


def name_of(variable: tf.Variable) -> str:
    """Return the name that a user knows a variable by: its path in Keras 3, and otherwise TensorFlow's name."""
    return _compat.keras_path(variable) or tensorflow_name_of(variable)


def tensorflow_name_of(variable: tf.Variable) -> str:
    """Return a variable's name without `:0`, as a `Saver` stores it. A float32 copy goes by that of its weight."""
    return re.sub(rf"({MASTER_SUFFIX}(_\d+)?)?(:\d+)?$", "", variable.name, count=1)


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
            f"gc.freeze() was called before ipu_optim was in use, so it cannot tell whether variables such as "
            f"{unknown} belong to frozen Keras layers. Give var_list the variables that should train, or "
            "create the optimizer before gc.freeze()."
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


@contextlib.contextmanager
def creating_state() -> Iterator[list[tuple[str, tf.Variable]]]:
    """Create plain untrainable variables outside any function, and list them by the names asked for."""
    created: list[tuple[str, tf.Variable]] = []
    strategy = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None

    def creator(next_creator: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
        value = kwargs["initial_value"]
        if tf.is_tensor(value) and tf.get_static_value(value) is not None:
            kwargs["initial_value"] = tf.get_static_value(value)  # A constant must leave its function too.
        with tf.init_scope(), contextlib.ExitStack() as stack:
            ipu = strategy_device(strategy) if strategy else None
            if ipu and callable(value) and tf.executing_eagerly():
                with tf.device("/device:CPU:0"):  # On the IPU each value would be a program to compile.
                    kwargs["initial_value"] = value()
            if strategy:
                stack.enter_context(tf.device(ipu or strategy.extended.parameter_devices[0]))
            variable = next_creator(**{**kwargs, "trainable": False, "use_resource": True})
        setattr(variable, _INITIAL, value if callable(value) else kwargs["initial_value"])
        created.append((kwargs.get("name") or "variable", variable))
        return variable

    with _compat.sole_variable_creator(creator):
        yield created


def reset(state: Sequence[tf.Variable]) -> None:
    """Give eager variables that `creating_state` made their first values again."""
    for variable in state:
        value = getattr(variable, _INITIAL)
        variable.assign(tf.convert_to_tensor(value() if callable(value) else value, variable.dtype))


def create(name: str, value: Any = 0, dtype: tf.DType = tf.float32, like: Any = None) -> tf.Variable:
    """Create a scalar, or a variable with the shape and place of `like`, under exactly this name."""

    def initial() -> tf.Tensor:
        return tf.constant(value, dtype) if like is None else tf.fill(like.shape, tf.constant(value, dtype))

    with creating_state(), tf.init_scope(), tf.compat.v1.get_default_graph().name_scope(None):
        place = contextlib.nullcontext() if like is None else tf.device(like.device)
        with place:
            variable = tf.Variable(initial, name=name, dtype=dtype)
    if like is not None and name.endswith(MASTER_SUFFIX):
        _compat.share_keras_path(like, variable)
    return variable
