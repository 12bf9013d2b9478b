"""What an audit returns."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Mapping, Sequence


@dataclass(frozen=True)
class Finding:
    """Something that is wrong whatever the author meant.

    Attributes:
        kind: replicas_drift, depends_on_split, never_updated, schedule_counts_micro_batches or float16_sum_overflows.
        message: The evidence in numbers, and the fix.
    """

    kind: str
    message: str


@dataclass(frozen=True)
class Audit:
    """What an optimizer does, in units of the true gradient.

    Attributes:
        findings: What is wrong with it.
        config: The native config of a factory that was shown to make the same updates, or None.
        nearest: Without such a factory, the config that comes closest, if any does.
        differences: How that one differs.
        equivalent: Whether the function that it was held `against` makes the same updates, or None without one.
        differences_from_against: Where they differ, and the options that do.
        multiple: The `total` multiple of the true gradient that the algorithm gets, where that shows, and its factors
            `loss_scale`, `count`, `replicas` and `other`.
        stated: The `learning_rate` and `epsilon` that the optimizer was given, where they are plain numbers.
        rates: The effective rate at some steps.
        setting: The program's `count`, `reduction` and `replicas`, and how many `weights` it trains.
        instructions: What else the program must do to use the factory.
        unseen: What an audit of this program cannot see.
    """

    findings: Sequence[Finding] = ()
    config: Mapping[str, Any] | None = None
    nearest: Mapping[str, Any] | None = None
    differences: Sequence[str] = ()
    equivalent: bool | None = None
    differences_from_against: Sequence[str] = ()
    multiple: Mapping[str, float] = field(default_factory=dict)
    stated: Mapping[str, float] = field(default_factory=dict)
    rates: Mapping[int, float] = field(default_factory=dict)
    setting: Mapping[str, Any] = field(default_factory=dict)
    instructions: Sequence[str] = ()
    unseen: Sequence[str] = ()

    @property
    def code(self) -> str | None:
        """The factory's call, as a line of Python."""
        if self.config is None:
            return None
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.config.items() if key != "optimizer")
        return f"ipu_optim.{self.config['optimizer']}({arguments})"

    def to_dict(self) -> dict[str, Any]:
        """Return all of it as plain data."""
        return {**dataclasses.asdict(self), "code": self.code}
