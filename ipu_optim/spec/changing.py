"""Options that change over a run: each is a schedule, a function of the step, or a variable."""

from __future__ import annotations

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Any, Callable, Mapping, Union

import numpy as np
import tensorflow as tf
from typing_extensions import get_args, get_origin

from ipu_optim import _compat, schema
from ipu_optim.errors import ConfigError
from ipu_optim.spec import schedules
from ipu_optim.spec.schedules import DEVICE, HOST, Schedule

ChangingNumber = Union[schema.NonNegative, tf.Tensor]
ChangingFraction = Union[schema.Fraction, tf.Tensor]
"""For a builder's parameter that may change over a run. It is then given a float32 scalar in place of a number."""
ACCEPTS = "float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any]"
_PROBES = np.unique(np.round(np.concatenate([np.arange(1000), np.geomspace(1000, 2**31 - 1, 2000)])))


@dataclass(frozen=True, eq=False)
class Changing(schema.Settings):
    """Stands for such an option's value. Unlike a variable, it is true, and equal to no number."""

    key: str
    source: Any
    annotation: Any
    """The type of the option as a number, which gives its range."""

    @property
    def is_foreign(self) -> bool:
        """Whether it comes from the user's code, and so was not checked with the options."""
        return not isinstance(self.source, Schedule)

    def on_device(self, step: tf.Tensor) -> tf.Tensor:
        """Return the value at an integer `step`, as a float32 scalar."""
        source = self.source
        if isinstance(source, Schedule):
            return source.rate(DEVICE, DEVICE.number(step))
        value = call(source, step, self.key) if callable(source) else DEVICE.number(tf.convert_to_tensor(source))
        return tf.stop_gradient(tf.reshape(value, []))

    def on_host(self, step: Any) -> Any:
        """Return a schedule's value at a step, or at each of an array of them."""
        with np.errstate(all="ignore"):  # The branch that `where` drops may overflow.
            return self.source.rate(HOST, HOST.number(step))

    def to_config(self) -> Any:
        return schema.plain(self.source)

    def _check_range(self) -> None:
        corners = np.add(getattr(self.source, "boundaries", ()), self.source.offset)
        steps = np.unique(np.maximum(np.concatenate([_PROBES, np.floor(corners), np.floor(corners) + 1]), 0))
        values = np.broadcast_to(np.float32(self.on_host(steps)), steps.shape)
        for position, limit in (np.argmin(values), "minimum"), (np.argmax(values), "maximum"):
            try:
                schema.convert(self.key, float(values[position]), self.annotation)
            except ConfigError as error:
                found = f"it is {values[position]:g} at step {steps[position]:.0f}: {error.problem}"
                schema.refuse(self.key, self.to_config(), f"{found} Change that value, or give it a {limit}.")


def option(default: Any, doc: str, annotation: Any) -> Any:
    """Declare a field of a dataclass as such an option."""
    accepts = ACCEPTS + (" | None" if default is None else "")
    return schema.option(default, doc, parser=parser(annotation), accepts=accepts)


def if_annotated(declared: schema.Option) -> schema.Option:
    """Let a builder's option change if its type is a union with `tf.Tensor`."""
    kinds = get_args(declared.type)
    if tf.Tensor not in kinds or getattr(get_origin(declared.type), "__name__", "Union") not in ("Union", "UnionType"):
        return declared
    number: Any = Union[tuple(kind for kind in kinds if kind is not tf.Tensor)]
    return declared._replace(type=number, parser=parser(number), accepts=ACCEPTS)


def parser(annotation: Any) -> schema.Parser:
    """Return the parser of an option that is a number of this type, or anything that gives one for each step."""

    def parse(key: str, value: Any) -> Any:
        value = source_of(key, value, "Give a variable, a schedule or a function of the step.")
        return Changing(key, value, annotation) if changes(value) else schema.convert(key, value, annotation)

    return parse


def changes(source: Any) -> bool:
    return isinstance(source, (Mapping, tf.Variable)) or callable(source)


def source_of(key: str, value: Any, instead_of_a_tensor: str) -> Any:
    """Return a plain variable for any kind of variable, and a number for an eager tensor."""
    if _compat.is_variable(value):
        if value.shape != () or not tf.as_dtype(value.dtype).is_floating:
            schema.refuse(key, value, "a variable must hold one floating-point number.")
        return _compat.unwrap(value)
    if tf.is_tensor(value) and not callable(value):
        if not _compat.is_eager_tensor(value):
            schema.refuse(key, value, f"a pipeline cannot capture a tensor. {instead_of_a_tensor}")
        return value.numpy()
    return value


def resolved(values: Mapping[str, Any], length: schedules.RunLength) -> dict[str, Any]:
    """Turn the mappings among options that change into schedules, now that the run's length is known."""
    result = dict(values)
    for name, value in among(values).items():
        if isinstance(value.source, Mapping):
            schedule = schedules.parse_schedule(value.source, length, None, value.key)
            result[name] = dataclasses.replace(value, source=schedule)
            result[name]._check_range()
    return result


def among(values: Mapping[str, Any]) -> dict[str, Changing]:
    return {name: value for name, value in values.items() if isinstance(value, Changing)}


def call(function: Callable[[tf.Tensor], Any], step: tf.Tensor, key: str) -> tf.Tensor:
    """Call a user's function with an integer step, or with a float if it does arithmetic like `0.1 * step`."""
    try:
        value = function(step)
        if tf.is_tensor(value) and value.dtype == tf.float64:  # As from `1 / step`. An IPU has no float64.
            with contextlib.suppress(TypeError, ValueError, tf.errors.InvalidArgumentError):
                value = function(tf.cast(step, tf.float32))
    except (TypeError, tf.errors.InvalidArgumentError):
        try:
            value = function(tf.cast(step, tf.float32))
        except TypeError as error:
            raise ConfigError(
                f"{key} is called with the step as a tensor, and failed on it. Give it one parameter, and "
                f"use tf.where and tf.minimum in place of if and min. The cause: {error}",
                key=key,
            ) from error
    return tf.cast(value() if callable(value) else value, tf.float32)  # Version 1 decays are lazy when eager.
