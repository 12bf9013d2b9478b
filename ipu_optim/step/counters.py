"""The scalar state of a step."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import tensorflow as tf

from ipu_optim.spec.changing import Changing
from ipu_optim.spec.options import Options
from ipu_optim.state.names import REPORTS
from ipu_optim.state.store import Store
from ipu_optim.targets import Target


class Counters:
    """The variables behind `metrics`. Counts are int32, the widest integer of an IPU."""

    def __init__(self, options: Options, store: Store) -> None:
        def scalar(name: str, value: float = 0, dtype: tf.DType = tf.int32) -> tf.Variable:
            return store.scalar(name, value, dtype)

        self._options = options
        dynamic = options.dynamic_scale
        self.metrics = {
            "applied_steps": scalar("applied_steps"),
            "skipped_steps": scalar("skipped_steps"),
            "loss_scale": scalar("loss_scale", _first_scale(options), tf.float32),
            "learning_rate": scalar("learning_rate", dtype=tf.float32),
        }
        if options.measures_norm:
            self.metrics["gradient_norm"] = scalar("gradient_norm", dtype=tf.float32)
        if options.skips or options.skip_norm or options.weighted:
            self.metrics["consecutive_skipped_steps"] = scalar("consecutive_skipped_steps")
        if dynamic:
            self._finite_streak = scalar("finite_streak")
        for name in (f"{report}/{group.name}" for group in options.groups if group.name for report in REPORTS):
            self.metrics[name] = scalar(name, dtype=tf.float32)

    def loss_scale(self) -> float | tf.Tensor:
        """Return the scale of the window that is being filled."""
        options, scale = self._options, self._options.loss_scale
        if isinstance(scale, Changing):
            return scale.on_device(self.metrics["applied_steps"] + options.first_step)
        return self.metrics["loss_scale"].read_value() if options.dynamic_scale else scale or 1.0

    def count(
        self, applied: tf.Tensor | None, reports: Mapping[str, Any], steps: Sequence[tf.Variable], target: Target
    ) -> list[tf.Operation]:
        """Record an update, and new values of metrics. `applied` is None where updates cannot be skipped."""
        metrics = self.metrics
        one = 1 if applied is None else tf.cast(applied, tf.int32)
        done = [step.assign_add(tf.cast(one, step.dtype)) for step in (metrics["applied_steps"], *steps)]
        done += [metrics[name].assign(value) for name, value in reports.items()]
        if applied is not None:
            run = tf.where(applied, 0, metrics["consecutive_skipped_steps"] + 1)
            stalled = tf.logical_and(run > 0, tf.equal(run % self._options.stall_after, 0))
            done += [
                metrics["skipped_steps"].assign_add(1 - one),
                metrics["consecutive_skipped_steps"].assign(run),
                target.report(stalled, _STALLED, run),
            ]
        return done

    def rescale(
        self, scale: tf.Tensor, finite: Any, informative: tf.Tensor | None, *sizes: tf.Tensor
    ) -> list[tf.Operation]:
        """Move the scale on, unless the update says nothing about it: it held no examples, or was a spike.

        An auto scale also takes the share of large elements, and the number of updates before this one.
        """
        dynamic, auto, streak = self._options.dynamic_scale, self._options.auto_scale, self._finite_streak.read_value()
        assert dynamic
        if auto:
            new = auto.steer(scale, streak, True if finite is None else finite, *sizes)
        else:
            new = dynamic.advance(scale, streak, finite)
        new = tf.maximum(new[0], dynamic.floor(weighted=self._options.weighted)), new[1]
        if informative is not None:
            new = tf.where(informative, new[0], scale), tf.where(informative, new[1], streak)
        return [self.metrics["loss_scale"].assign(new[0]), self._finite_streak.assign(new[1])]


def _first_scale(options: Options) -> float:
    scale = options.loss_scale
    if isinstance(scale, Changing):
        return 1.0 if scale.is_foreign else float(scale.on_host(options.first_step))
    return float(scale.initial if options.dynamic_scale else scale or 1.0)


_STALLED = (
    "Training has stalled. Look for a NaN in the data or the model, a fixed loss scale that is too high, "
    "a skip_norm that is too low, or weights of zero. Updates skipped in a row"
)
