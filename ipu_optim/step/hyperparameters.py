"""What the rate, the options that change, and the groups' starts are at one update."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable, Mapping, NamedTuple

import tensorflow as tf

from ipu_optim import schema
from ipu_optim.spec import rate
from ipu_optim.spec.changing import Changing
from ipu_optim.spec.groups import Group
from ipu_optim.spec.specification import Spec

Supplied = Mapping[str, Any]
"""The last stage's outputs, by the names that the `outputs` option gives them."""


class GroupValues(NamedTuple):
    """The values for one group, or for the rest."""

    rate: tf.Tensor
    scheduled: Mapping[str, tf.Tensor]
    """The other options that change over the run."""
    started: tf.Tensor | None
    """None for weights that are never frozen."""

    def unless_frozen(self, value: tf.Tensor) -> tf.Tensor:
        return value if self.started is None else tf.where(self.started, value, 0.0)


class Hyperparameters:
    """Reads each source once, however many groups have it. `values` may be replaced by their means over replicas."""

    def __init__(self, spec: Spec, groups: Iterable[Group | None], supplied: Supplied, count: tf.Variable) -> None:
        """`count` is the number of applied updates."""
        self._spec, options = spec, spec.options
        self._groups = list(dict.fromkeys([None, *groups]))
        self._is_supplied = bool(supplied)
        self.come_from_data = "learning_rate" in supplied or "global_step" in supplied
        self.values: dict[Any, tf.Tensor] = {}
        step = None
        if "learning_rate" not in supplied or spec.reads_more_than_the_rate:
            step = tf.convert_to_tensor(supplied.get("global_step", count))
            step = step + options.first_step if options.first_step else step
        given = supplied.get("learning_rate")
        self._add(None, rate.on_device(options, step) if given is None else tf.cast(given, tf.float32))
        own = [source for group in self._groups for source in spec.of(group).changing.values()]
        for source in (options.clip_norm, options.skip_norm, *own):
            if isinstance(source, Changing) and _key(source) not in self.values:
                self._add(_key(source), source.on_device(step))
        for group in filter(None, self._groups):
            if group.has_rate:
                self._add(group, rate.on_device(group.options, step))
            if group.start_step and group.start_step not in self.values:
                self._add(group.start_step, tf.cast(tf.greater_equal(step, group.start_step), tf.float32))

    def limit(self, option: Any) -> Any:
        """Return the value of `clip_norm` or `skip_norm`. A function may well give infinity for no limit."""
        if not isinstance(option, Changing):
            return option
        value = self.values[_key(option)]
        return tf.clip_by_value(value, 2.0**-100, tf.float32.max) if option.is_foreign else value

    def by_group(self, factor: Any, detach: Callable[[tf.Tensor], tf.Tensor]) -> dict[Group | None, GroupValues]:
        """Every rate is multiplied by `factor`, if there is one. Each number passes through `detach` at the end."""

        @functools.lru_cache(maxsize=None)
        def final(key: Any, *, is_rate: bool = False, scale: float | None = None) -> tf.Tensor:
            value = self.values[key]
            for each in factor if is_rate else None, scale:
                value = value if each is None else value * each
            return detach(value)

        def of_group(group: Group | None) -> GroupValues:
            source, scale = (group if group.has_rate else None, group.learning_rate_scale) if group else (None, None)
            scheduled = {name: final(_key(option)) for name, option in self._spec.of(group).changing.items()}
            started = self.values[group.start_step] > 0.5 if group and group.start_step else None
            return GroupValues(final(source, is_rate=True, scale=scale), scheduled, started)

        return {group: of_group(group) for group in self._groups}

    def usable(self, by_group: Mapping[Group | None, GroupValues]) -> list[tf.Tensor]:
        """Return the conditions that the values from the user's code are numbers. Those of frozen groups may not be."""
        conditions = []
        for group, values in by_group.items():
            spec = self._spec.of(group)
            foreign = [values.scheduled[name] for name, source in spec.changing.items() if source.is_foreign]
            if (group is None or group.has_rate) and (self._is_supplied or spec.options.rate_is_foreign):
                foreign.append(values.rate)
            conditions += [tf.math.is_finite(values.unless_frozen(value)) for value in foreign]
        clip_norm = self._spec.options.clip_norm
        is_foreign = isinstance(clip_norm, Changing) and clip_norm.is_foreign
        return conditions + ([self.values[_key(clip_norm)] >= 0] if is_foreign else [])

    def _add(self, key: Any, value: tf.Tensor) -> None:
        self.values[key] = tf.convert_to_tensor(value) if value.shape == () else tf.reshape(value, [])


def _key(source: Changing) -> Any:
    return "option", schema.key_of(source)
