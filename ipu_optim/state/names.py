"""The names under which state is stored. Users' files hold them, so none may change."""

from __future__ import annotations

PER_WEIGHT = ".per_weight"
"""Ends the name of a slot that stands, for one weight, in the place of the scalar with the rest of that name."""

MASTER = "master"
"""The slot with the float32 copy of a 16-bit weight."""
AVERAGE = "average"
"""The slot with a weight's moving average."""
AVERAGE_OFFSET = "average_offset"
"""The slot of an algorithm that keeps an average itself: how far that is from the weight."""
ACCUMULATORS = {"float32": "micro_batch_sum", "float16": "micro_batch_mean"}
"""The slot in which a window collects a weight's gradients, for each `gradient_dtype`."""

MICRO_BATCHES, LOSS_SCALE, TOKEN_COUNT, EXAMPLES = "micro_batches", "loss_scale", "weight", "window_examples"
WINDOW_SCALARS = (MICRO_BATCHES, LOSS_SCALE, TOKEN_COUNT, EXAMPLES)
"""The first window has these as scalars. Each other window has them as per-weight slots of one of its weights."""
FIRST_TOKEN_COUNT = f"{TOKEN_COUNT}.{ACCUMULATORS['float32']}"
"""The exception: the first window sums its token counts in a slot of the dummy scalar `TOKEN_COUNT`."""

BASE_RATE = "base_learning_rate"
"""The scalar with the rate that Keras's callbacks may change."""
AVERAGE_CHECKSUM = "average_checksum"
"""The scalar that is not 0 while a Keras model holds its averages, and the slots hold what was trained."""
FINITE_STREAK = "finite_streak"
"""The scalar that only a loss scale which adapts has."""
AVERAGED_STEPS = "averaged_steps"
REPORTS = ("learning_rate", "gradient_norm")
"""The scalars that only tell of the last update. A group that has a name has them too, as `<report>/<name>`."""
_COUNTERS = ("applied_steps", "skipped_steps", "consecutive_skipped_steps", "iterations", AVERAGED_STEPS)


def flat(name: str) -> str:
    """Return a scalar's name as Keras's files spell it, which is the spelling in which names are compared."""
    return name.replace("/", ".")


def is_report(name: str) -> bool:
    return flat(name).partition(".")[0] in REPORTS


def is_counter(name: str) -> bool:
    """Whether a scalar is the step's own and no part of a window, as opposed to one that an algorithm has made."""
    return name in (*_COUNTERS, LOSS_SCALE, FINITE_STREAK, BASE_RATE, AVERAGE_CHECKSUM) or is_report(name)
