"""Newbob: lower the learning rate when the validation score stops improving."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Any, Mapping, Optional, Sequence, Tuple

import msgspec
import numpy as np
import tensorflow as tf
from typing_extensions import Annotated, Literal

from ipu_optim import _compat, schema
from ipu_optim.errors import RestoreError
from ipu_optim.schema import Count, NonNegative, Positive, Steps, option
from ipu_optim.state.formats.checkpoint import RestoreWriter

_ABSOLUTE = ("mode", "preset_rates", "minimum", "decay", "growth", "threshold", "min_epochs")
_RELATIVE = (*_ABSOLUTE, "divide_by_old", "relative_to_rate")
_USED_BY = {
    "constant": _ABSOLUTE[:3],
    "absolute": _ABSOLUTE,
    "relative": _RELATIVE,
    "multi_epoch": (*_RELATIVE, "window", "update_interval", "grow_threshold"),
}


@dataclass(frozen=True)
class Rule(schema.Settings):
    """An epoch here is the time between two scores."""

    mode: Literal["relative", "absolute", "multi_epoch", "constant"] = option("relative", "How change is measured.")
    threshold: float = option(-0.01, "The rate decays when the score's change is above this.")
    decay: Annotated[float, msgspec.Meta(gt=0, le=1)] = option(0.5, "What the rate is then multiplied by.")
    growth: Annotated[float, msgspec.Meta(ge=1)] = option(1.0, "What it is multiplied by otherwise.")
    minimum: NonNegative = option(0.0, "The rate's floor.")
    min_epochs: Steps = option(0, "How many epochs a new rate is kept for, at least.")
    preset_rates: Tuple[Positive, ...] = option((), "The rates of the first epochs.")
    divide_by_old: bool = option(False, "Measure change against the old score instead of the new.")
    relative_to_rate: bool = option(False, "Expect less change as the rate falls below learning_rate.")
    window: Count = option(5, "How many changes are averaged.")
    update_interval: Optional[Count] = option(None, "Epochs between decisions. By default the window.")
    grow_threshold: Optional[float] = option(None, "Grow only below this change. By default the threshold.")

    def next_rate(self, base: float, rates: Sequence[float], scores: Sequence[float]) -> float:
        """Return the rate for the epoch after those with these rates and scores."""
        if len(rates) < len(self.preset_rates):
            return self.preset_rates[len(rates)]
        if not rates:
            return base
        if self.min_epochs > 1 and list(rates[-self.min_epochs :]) != [rates[-1]] * self.min_epochs:
            return rates[-1]
        return max(self.minimum, rates[-1] * self._factor(base, rates, scores))

    def _factor(self, base: float, rates: Sequence[float], scores: Sequence[float]) -> float:
        done, several = len(scores), self.mode == "multi_epoch"
        if self.mode == "constant" or done < 2 or (several and done % (self.update_interval or self.window)):
            return 1.0
        epochs = range(1, done)[-self.window if several else -1 :]
        change = sum(self._change(scores[i - 1], scores[i], rates[i] / base) for i in epochs) / len(epochs)
        if change > self.threshold:
            return self.decay
        grows = not several or change < (self.threshold if self.grow_threshold is None else self.grow_threshold)
        return self.growth if grows else 1.0

    def _change(self, old: float, new: float, share_of_base: float) -> float:
        if self.mode == "absolute" or new == old:
            return new - old
        scale = abs(old if self.divide_by_old else new) * (share_of_base if self.relative_to_rate else 1.0)
        return (new - old) / scale if scale else math.copysign(math.inf, new - old)


def parse(key: str, given: Mapping[str, Any]) -> Rule:
    rule = schema.parse_record(Rule, key, given)
    for name, value in rule.to_config().items():
        if name not in _USED_BY[rule.mode]:
            schema.refuse(f"{key}.{name}", value, f"the mode {rule.mode!r} does not use it. Remove it.")
    return rule


class Newbob(_compat.SavedByKeeper, tf.Module):
    """Keeps a learning rate in a variable, so that changing it compiles nothing again.

    The rates equal RETURNN's. The history is in a variable too, so `tf.train.Checkpoint(newbob=newbob)` and
    `tf.compat.v1.train.Saver` both save it. A run that is restored with another `learning_rate` goes on from the rate
    that it had reached, times the new one over the old. In graph mode, the methods need a session, or a default one.

    Args:
        learning_rate: The rate at the start.
        **options: `mode` (relative, absolute, multi_epoch or constant), `threshold`, `decay`, `growth`, `minimum`,
            `min_epochs`, `preset_rates`, `divide_by_old`, `relative_to_rate`, `window`, `update_interval`
            and `grow_threshold`.

    Example:
        newbob = ipu_optim.training.Newbob(0.01, mode="relative", decay=0.5)
        optimizer_function = ipu_optim.nadam(newbob.learning_rate)
        rates = [newbob.update(validation_loss) for validation_loss in (2.0, 1.0, 1.0)]  # After each epoch.
        assert rates == [0.01, 0.01, 0.005]
    """

    def __init__(self, learning_rate: float, **options: Any) -> None:
        tf.Module.__init__(self, name="newbob")
        _compat.SavedByKeeper.__init__(self, _Keeper(self))
        self._base = schema.convert("learning_rate", learning_rate, Positive)
        self._rule = parse("newbob", options)
        first = self._rule.next_rate(self._base, [], [])
        self.learning_rate = tf.Variable(first, False, name="newbob/learning_rate", dtype=tf.float32)
        # A device holds no strings, so this one stays on the host whatever strategy is in scope.
        with _compat.sole_variable_creator(lambda create, **kwargs: create(**kwargs)), tf.device("/device:CPU:0"):
            self.state = tf.Variable(
                json.dumps({"base": self._base, "rates": [first], "scores": []}), False, name="newbob/state"
            )

    def update(self, score: float, session: tf.compat.v1.Session | None = None) -> float:
        """Take the validation score of the epoch that has ended, where lower is better. Returns the new rate."""
        score = float(score)
        if not math.isfinite(score):
            raise ValueError(f"The validation score is {score}. Newbob needs a finite one; the rate is unchanged.")
        state = self._read(session)
        if state.get("base", self._base) != self._base:
            raise RestoreError(
                f"A Saver has restored the rate of a run whose learning_rate was {state['base']:g}, and not "
                f"{self._base:g}. Call newbob.resume(session) right after the restore."
            )
        state["scores"].append(score)
        rate = self._rule.next_rate(self._base, state["rates"], state["scores"])
        state["rates"].append(rate)
        _compat.load_values([self.learning_rate, self.state], [rate, json.dumps(state)], session)
        return rate

    def resume(self, session: tf.compat.v1.Session | None = None, *, started_at: float | str | None = None) -> None:
        """Carry the rate that a `Saver` has restored over to this `learning_rate`. Other restores do so themselves.

        Args:
            session: Needed in graph mode, unless there is a default one.
            started_at: The run's first `learning_rate`, for a checkpoint that is older than version 0.4.
        """
        _compat.load_values([self.learning_rate, self.state], self._resumed(self._read(session), started_at), session)

    def _resumed(self, state: dict[str, Any], started_at: float | str | None = None) -> tuple[float, str]:
        old, rates = float(state.get("base") or started_at or self._base), state["rates"]
        if old != self._base and len(rates) > len(self._rule.preset_rates):
            rates[-1] = max(self._rule.minimum, rates[-1] * self._base / old)
        return rates[-1], json.dumps({**state, "base": self._base})

    def rebase(self, old: float, new: float, session: tf.compat.v1.Session | None = None) -> None:
        """Convert the scores so far to another validation, which gives `new` for a model that had `old`."""
        state = self._read(session)
        by_ratio = self._rule.mode != "absolute" and old * new > 0
        state["scores"] = [score * new / old if by_ratio else score + new - old for score in state["scores"]]
        _compat.load_values([self.state], [json.dumps(state)], session)

    def history(self, session: tf.compat.v1.Session | None = None) -> list[dict[str, Any]]:
        """Return each epoch's number, `learning_rate` and `score`. The one under way has no score yet."""
        state = self._read(session)
        pairs = zip(state["rates"], [*state["scores"], None])
        return [{"epoch": i, "learning_rate": rate, "score": score} for i, (rate, score) in enumerate(pairs, 1)]

    def _read(self, session: tf.compat.v1.Session | None) -> dict[str, Any]:
        (text,) = _compat.read_values([self.state], session)
        return json.loads(text)


class _Keeper:
    """Stands between a `Newbob` and `tf.train.Checkpoint`, which would put the saved rate back as it was."""

    def __init__(self, newbob: Newbob) -> None:
        self._newbob = newbob

    def saved_variables(self) -> dict[str, tf.Variable]:
        return {"learning_rate": self._newbob.learning_rate, "state": self._newbob.state}

    def saved_words(self) -> list[str]:
        return []

    def restore(self, saved: _compat.SavedObject, weights: object) -> None:
        newbob, state = self._newbob, json.loads(np.asarray(saved.children["state"]).item())
        rate, text = newbob._resumed(state)
        is_unchanged = state.get("base", newbob._base) == newbob._base  # The rate may have been assigned by hand.
        values = (
            saved.children["learning_rate"] if is_unchanged else np.float32(rate),
            np.asarray(text.encode(), object),
        )
        RestoreWriter(saved).write(list(zip((newbob.learning_rate, newbob.state), values)))
