"""The arithmetic of one window. It holds the sum of its gradients in float32, or their running mean in float16."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from ipu_optim.spec.options import Options
from ipu_optim.step.gradients import Gradients


class Tally(NamedTuple):
    """A window's scalars after a call."""

    micro_batches: tf.Tensor
    token_count: tf.Tensor | None
    loss_scale: tf.Tensor | None = None
    examples: tf.Tensor | None = None
    scale_ratio: tf.Tensor | None = None
    """The window's loss scale over the current one, unless they are sure to be equal."""
    gain: tf.Tensor | None = None
    """The window's loss scale over that of this call's gradients, likewise."""
    share: tf.Tensor | None = None
    """The share of this call's examples among the window's."""


@dataclass(eq=False)
class Accumulator:
    options: Options
    micro_batches: tf.Variable
    loss_scale: tf.Variable
    """The scale at which this window's gradients were summed. For the first window it is the metric of that name."""
    token_count: tf.Variable | None
    """With a `weight` output, the total of those weights."""
    examples: tf.Variable | None
    """How many its micro-batches had together, where they are weighted by that. 0 in a checkpoint that did not say."""

    @property
    def keeps_mean(self) -> bool:
        return self.options.accumulation_method != "SUM"

    def tally(self, current_scale: tf.Tensor | float) -> Tally:
        """Return the scalars as they are."""
        token_count = None if self.token_count is None else self.token_count.read_value()
        return Tally(self.micro_batches.read_value(), token_count, scale_ratio=self.loss_scale / current_scale)

    def counted(self, gradients: Gradients) -> tuple[Tally, tf.Tensor]:
        """Return the scalars with one more micro-batch, the loss scale aside, and the count before it."""
        before = self.micro_batches.read_value()
        tally = Tally(before + 1, None if self.token_count is None else self.token_count + gradients.token_count)
        if self.examples is not None and gradients.examples is not None:
            known = tf.where(self.examples > 0, self.examples, tf.cast(before, tf.float32) * gradients.examples)
            examples = known + gradients.examples
            tally = tally._replace(examples=examples, share=tf.math.divide_no_nan(gradients.examples, examples))
        return tally, before

    def in_own_scale(
        self, tally: Tally, before: tf.Tensor, current: tf.Tensor | float, used: tf.Tensor | None
    ) -> Tally:
        """A window keeps the scale that was current at its first micro-batch. `used` is that of the gradients."""
        scale = tf.where(tf.equal(before, 0), current, self.loss_scale)
        ratio = scale / current
        return tally._replace(loss_scale=scale, scale_ratio=ratio, gain=ratio if used is None else scale / used)

    def add(self, total: tf.Tensor, gradient: tf.Tensor | None, tally: Tally) -> tf.Tensor:
        """Return a weight's accumulator with one more gradient, for which None stands for zeros."""
        count = tf.cast(tally.micro_batches, tf.float32)
        if gradient is not None and tally.gain is not None:
            gradient = tf.cast(gradient, tf.float32) * tally.gain
        if not self.keeps_mean and tally.share is None:
            return total if gradient is None else total + gradient
        gradient = 0.0 if gradient is None else tf.cast(gradient, tf.float32)
        if not self.keeps_mean and tally.share is not None:  # The sum stays `count` times the mean over the examples.
            return total * (count * (1 - tally.share) / tf.maximum(count - 1, 1.0)) + gradient * (count * tally.share)
        mean = tf.cast(total, tf.float32)
        step = (gradient - mean) / count if tally.share is None else (gradient - mean) * tally.share
        return tf.cast(mean + step, total.dtype)

    def is_full(self, tally: Tally) -> tf.Tensor:
        return tally.micro_batches >= self.options.gradient_accumulation_count

    def reduced_token_count(self, tally: Tally) -> tf.Tensor | None:
        """Return the total of a `weight` output, reduced as the gradients are."""
        is_mean = self.keeps_mean and tally.token_count is not None
        return tally.token_count / tf.cast(tally.micro_batches, tf.float32) if is_mean else tally.token_count

    def to_full_count(self, tally: Tally, first: Tally) -> tf.Tensor:
        """Return what makes the accumulators those that the step expects: of a full count, at the current scale.

        The step divides by the token count of the `first` of the windows that close together.
        """
        options = self.options
        if options.weighted:
            factor = tf.math.divide_no_nan(self.reduced_token_count(first), self.reduced_token_count(tally))
        else:
            fullness = tf.cast(tally.micro_batches, tf.float32) / options.gradient_accumulation_count
            as_asked = self.keeps_mean == (options.reduction == "mean")
            factor = tf.constant(1.0) if as_asked else fullness if self.keeps_mean else 1 / fullness
        return factor if tally.scale_ratio is None else factor / tally.scale_ratio

    def assignments(self, tally: Tally) -> list[tuple[tf.Variable, tf.Tensor]]:
        variables = self.micro_batches, self.token_count, self.loss_scale, self.examples
        return [(variable, value) for variable, value in zip(variables, tally) if value is not None]

    def cleared_on_closing(self) -> list[tf.Variable]:
        return [variable for variable in (self.micro_batches, self.token_count, self.examples) if variable is not None]
