"""An exponential moving average of the weights."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Iterator, Mapping, Sequence

import tensorflow as tf

from ipu_optim import schema
from ipu_optim.schema import Fraction, Steps, option

SLOT = "average"


@dataclass(frozen=True)
class MovingAverage(schema.Settings):
    """`average += (1 - decay) * (weight - average)` after each update, starting from the first weights."""

    decay: Fraction = option(0.999, "The share of the old average that an update keeps.")
    start_step: Steps = option(0, "Until this step the average equals the weights.")
    dynamic_decay: bool = option(False, "Use at most (1 + n) / (10 + n) as the decay of the n-th update.")

    def decay_at(self, updates: tf.Tensor) -> tf.Tensor:
        """Return the decay for the update that follows `updates` earlier ones."""
        n = tf.cast(updates - self.start_step, tf.float32)
        decay = tf.minimum(self.decay, (1 + n) / (10 + n)) if self.dynamic_decay else self.decay
        return tf.where(n < 0, 0.0, decay)


def parse_moving_average(key: str, value: Any) -> MovingAverage | None:
    if value is None:
        return None
    if isinstance(value, Mapping):
        return schema.parse_record(MovingAverage, key, value)
    return MovingAverage(schema.convert(key, value, Fraction))


@contextlib.contextmanager
def swapped_in(pairs: Sequence[tuple[tf.Variable, tf.Variable]], session: Any) -> Iterator[None]:
    """Give each weight its average's value, and its own back afterwards. The copies wait on the host."""
    weights = [weight for weight, _ in pairs]
    originals, averages = zip(*(session.run(pairs) if session else [(w.numpy(), a.numpy()) for w, a in pairs]))

    def load(values: Sequence[Any]) -> None:
        values = [value.astype(w.dtype.as_numpy_dtype) for w, value in zip(weights, values)]
        if session:  # Feeding the initializers adds no op, so this works in a finalized graph.
            initializers = [weight.initializer for weight in weights]
            session.run(initializers, {op.inputs[1]: value for op, value in zip(initializers, values)})
        else:
            for weight, value in zip(weights, values):
                weight.assign(value)

    load(averages)
    try:
        yield
    finally:
        load(originals)
