"""Counting epochs in a run whose steps change in size.

Steps count on when a run is resumed with more replicas or a smaller batch, but an epoch then has another number of
them. So the run's end and its validations move, and a schedule in epochs is read at the pace of the first steps.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple

import tensorflow as tf

from ipu_optim.spec import rate
from ipu_optim.spec.options import Options
from ipu_optim.spec.schedules.parsing import needs_total_steps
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
        """The first release stored no clock, but its position tells how large the steps were."""
        if record.clock:
            return cls(*(record.clock[field] for field in cls._fields))
        return cls.new(record.num_examples, round(record.position / record.step))

    def resumed(self, step: int, epoch: int) -> Clock:
        """Go on from `step` with `epoch` steps to an epoch, at the same point in the epoch, to the nearest step."""
        return self._replace(epoch=epoch, shift=round((step + self.shift) * epoch / self.epoch) - step)

    @property
    def has_changed(self) -> bool:
        return bool(self.shift) or self.epoch != self.first_epoch

    def paced(self, options: Options) -> Callable[[tf.Tensor], tf.Tensor]:
        """Return the rate of `options`, which count the run's first steps, as a function of its present ones."""

        def at(step: tf.Tensor) -> tf.Tensor:
            first = tf.cast(tf.maximum(step + self.shift, 0), tf.float32) * self.first_epoch / self.epoch
            return rate.on_device(options, first + options.first_step)

        return at


def rate_follows_epochs(given: Mapping[str, Any], *, ends_in_epochs: bool) -> bool:
    """Whether a config's rate is a function of the epoch. The schedule decides, or without one the warm-up."""
    schedule, warmup = given.get("learning_rate"), given.get("warmup")
    if isinstance(schedule, Mapping) and needs_total_steps(schedule):
        return ends_in_epochs
    if isinstance(schedule, Mapping) and any(key.endswith("epochs") for key in schedule):
        return True
    counts_steps = isinstance(schedule, Mapping) and str(schedule.get("schedule")).strip().lower() != "constant"
    if counts_steps or callable(schedule) or not isinstance(warmup, Mapping):
        return False
    return "epochs" in warmup or ("fraction" in warmup and ends_in_epochs)
