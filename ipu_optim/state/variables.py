"""Creating an optimizer's variables, and writing values from the host into them."""

from __future__ import annotations

import contextlib
import re
import weakref
from typing import Any, Callable, Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.state.names import MASTER
from ipu_optim.state.snapshot import Value
from ipu_optim.targets import strategy_device

_ORIGIN = "_ipu_optim_origin"
"""The attribute of a variable that holds the name that was asked for, and its first value."""
_AVERAGES = "_ipu_optim_averages"


def name_of(variable: tf.Variable) -> str:
    """Return the name that a user knows a variable by: its path in Keras 3, and otherwise TensorFlow's name."""
    return _compat.keras_path(variable) or tensorflow_name_of(variable)


def tensorflow_name_of(variable: tf.Variable) -> str:
    """Return a variable's name without `:0`, as a `Saver` stores it. A float32 copy goes by that of its weight."""
    return re.sub(rf"(/{MASTER}(_\d+)?)?(:\d+)?$", "", variable.name, count=1)


def named(found: Iterable[tf.Variable], name_of: Callable[[tf.Variable], str] = name_of) -> dict[str, tf.Variable]:
    """Key variables by name. Those that share one are numbered in their order."""
    result: dict[str, tf.Variable] = {}
    for variable in found:
        name = key = name_of(variable)
        number = 0
        while key in result:
            number += 1
            key = f"{name}_{number}"
        result[key] = variable
    return result


@contextlib.contextmanager
def creating_state() -> Iterator[list[tf.Variable]]:
    """Create plain untrainable variables outside any function, and list them."""
    created: list[tf.Variable] = []
    strategy = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None

    def creator(next_creator: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
        value = kwargs["initial_value"]
        if tf.is_tensor(value) and tf.get_static_value(value) is not None:
            kwargs["initial_value"] = value = tf.get_static_value(value)  # A constant must leave its function too.
        with tf.init_scope(), contextlib.ExitStack() as stack:
            ipu = strategy_device(strategy) if strategy else None
            if ipu and callable(value) and tf.executing_eagerly():
                with tf.device("/device:CPU:0"):  # On the IPU each value would be a program to compile.
                    kwargs["initial_value"] = value()
            if strategy:
                stack.enter_context(tf.device(ipu or strategy.extended.parameter_devices[0]))
            variable = next_creator(**{**kwargs, "trainable": False, "use_resource": True})
        setattr(variable, _ORIGIN, (kwargs.get("name") or "variable", value))
        created.append(variable)
        return variable

    with _compat.sole_variable_creator(creator):
        yield created


def creation_name(variable: tf.Variable) -> str:
    """Return the name that was asked for, which a graph may have made unique with a number."""
    return str(getattr(variable, _ORIGIN, [variable.name])[0])


def create(name: str, value: Any = 0, dtype: tf.DType = tf.float32, like: tf.Variable | None = None) -> tf.Variable:
    """Create a scalar, or a variable with the shape and place of `like`, under exactly this name."""

    def initial() -> tf.Tensor:
        return tf.constant(value, dtype) if like is None else tf.fill(like.shape, tf.constant(value, dtype))

    with creating_state(), tf.init_scope(), tf.compat.v1.get_default_graph().name_scope(None):
        place = contextlib.nullcontext() if like is None else tf.device(like.device)
        with place:
            variable = tf.Variable(initial, name=name, dtype=dtype)
    if like is not None and name.endswith(f"/{MASTER}"):
        _compat.share_keras_path(like, variable)
    return variable


def note_average(weight: tf.Variable, slot: tf.Variable) -> None:
    """Let whoever replaces a weight's value find the slots that are no longer true of it, without their optimizer."""
    vars(weight).setdefault(_AVERAGES, []).append(weakref.ref(slot))


def averages_of(weight: tf.Variable) -> list[tf.Variable]:
    return [slot for slot in (noted() for noted in vars(weight).get(_AVERAGES, ())) if slot is not None]


class Writer:
    """Puts values into variables: eagerly, or through a session. None stands for a variable's first value."""

    def __init__(self, session: tf.compat.v1.Session | None = None) -> None:
        self._session = session

    def write(self, pairs: Sequence[tuple[tf.Variable, Value | None]]) -> None:
        given = [(variable, value) for variable, value in pairs if value is not None]
        fresh = [variable for variable, value in pairs if value is None]
        if self._session:
            self._session.run([variable.initializer for variable in fresh])
        else:
            for variable in fresh:
                value = getattr(variable, _ORIGIN)[1]
                variable.assign(tf.convert_to_tensor(value() if callable(value) else value, variable.dtype))
        arrays = (np.asarray(value).astype(variable.dtype.as_numpy_dtype, copy=False) for variable, value in given)
        _compat.load_values([variable for variable, _ in given], arrays, self._session)

    def starts_fresh(self, variable: tf.Variable) -> None:
        """Is told of a variable that is created after the restore, and has no saved value."""
