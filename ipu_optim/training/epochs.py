"""Counting epochs in a run whose steps change in size.

Steps count on when a run is resumed with more replicas or a smaller batch, but an epoch then has another number of
them. So the run's end and its validations move, and a schedule in epochs is read at the pace of the first steps.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Mapping, NamedTuple

import tensorflow as tf

from ipu_optim.spec import changing, rate
from ipu_optim.spec.schedules.parsing import needs_total_steps
from ipu_optim.spec.specification import Spec
from ipu_optim.training.storage.checkpoints import Record


class Clock(NamedTuple):
    """After `step` steps, `(step + shift) / epoch` epochs are done. Checkpoints store these fields by name."""

    epoch: int
    """Steps to an epoch."""
    shift: int
    first_epoch: int
    """Steps to an epoch when the run began. Schedules are laid out in those."""
    first_examples_per_step: int

    @classmethod
    def new(cls, num_examples: int, examples_per_step: int) -> Clock:
        epoch = max(1, round(num_examples / examples_per_step))
        return cls(epoch, 0, epoch, examples_per_step)

    @classmethod
    def of(cls, record: Record) -> Clock:
        """Version 0.1 stored no clock, but its position tells how large the steps were."""
        if record.clock:
            return cls(*(record.clock[field] for field in cls._fields))
        return cls.new(record.num_examples, round(record.position / record.step))

    def resumed(self, step: int, epoch: int) -> Clock:
        """Go on from `step` with `epoch` steps to an epoch, at the same point in the epoch, to the nearest step."""
        return self._replace(epoch=epoch, shift=round((step + self.shift) * epoch / self.epoch) - step)

    @property
    def has_changed(self) -> bool:
        return bool(self.shift) or self.epoch != self.first_epoch

    def in_first_steps(self, step: tf.Tensor) -> tf.Tensor:
        """Return how many of the run's first steps it would have taken to get as far."""
        return tf.cast(tf.maximum(step + self.shift, 0), tf.float32) * self.first_epoch / self.epoch


def paced(clock: Clock, spec: Spec, given: Mapping[str, Any], *, ends_in_epochs: bool) -> dict[str, Any]:
    """Return the options to change, so that those which go by epochs keep their pace. `given` are those of `spec`.

    Each becomes a function of the present step. A rate's function includes the warm-up, which all rates share. So
    they all become functions, and the warm-up is taken out.
    """
    first = spec.options.first_step

    def follows(key: str, value: Any) -> bool:
        if key != "learning_rate" and not (isinstance(value, Mapping) and "schedule" in value):
            return False
        return _follows_epochs(value, given.get("warmup") if key == "learning_rate" else None, ends_in_epochs)

    def function(at: Callable[[tf.Tensor], tf.Tensor], is_paced: bool) -> Callable[[tf.Tensor], tf.Tensor]:
        return lambda step: at(clock.in_first_steps(step - first) + first if is_paced else step)

    def changes(spec: Spec, written: Mapping[str, Any]) -> dict[str, Any]:
        options = changing.among({**vars(spec.options), **spec.own_values})
        curves = {key: each.on_device for key, each in options.items() if follows(key, written.get(key))}
        if written.get("learning_rate") is not None:
            curves["learning_rate"] = functools.partial(rate.on_device, spec.options)
        return {key: function(at, follows(key, written[key])) for key, at in curves.items()}

    groups = [(spec.of(group), written) for group, written in zip(spec.options.groups, given.get("groups", ()))]
    if not any(follows(key, value) for each in (given, *(w for _, w in groups)) for key, value in each.items()):
        return {}
    result = {"warmup": None, "warmup_steps": 0, **changes(spec, given)}
    return {**result, "groups": [{**written, **changes(own, written)} for own, written in groups]} if groups else result


def _follows_epochs(schedule: Any, warmup: Any, ends_in_epochs: bool) -> bool:
    """Whether a config's option is a function of the epoch. The schedule decides, or without one the warm-up."""
    if isinstance(schedule, Mapping) and needs_total_steps(schedule):
        return ends_in_epochs
    if isinstance(schedule, Mapping) and any(key.endswith("epochs") for key in schedule):
        return True
    counts_steps = isinstance(schedule, Mapping) and str(schedule.get("schedule")).strip().lower() != "constant"
    if counts_steps or callable(schedule) or not isinstance(warmup, Mapping):
        return False
    return "epochs" in warmup or ("fraction" in warmup and ends_in_epochs)
