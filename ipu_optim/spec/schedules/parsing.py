"""From the mappings in a config to schedules, with lengths in epochs or in fractions of the run turned into steps."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping, NamedTuple, Tuple

from ipu_optim import schema
from ipu_optim.errors import ConfigError
from ipu_optim.spec.schedules.base import SCHEDULES, Length, Schedule
from ipu_optim.spec.schedules.warmup import Warmup

_RATE = "learning_rate"


class RunLength(NamedTuple):
    """What is known of a run's size."""

    total_steps: int | None
    num_examples: int | None
    batch_size: int | None

    def from_epochs(self, key: str, epochs: Any) -> Any:
        if self.num_examples is None or self.batch_size is None:
            fix = "also give num_examples, and batch_size (examples per update)."
            raise ConfigError(f"{key} is in epochs: {fix}", key=key)
        if isinstance(epochs, (list, tuple)):
            return [self.from_epochs(key, each) for each in schema.convert(key, epochs, Tuple[float, ...])]
        return round(schema.convert(key, epochs, schema.NonNegative) * self.num_examples / self.batch_size)

    def from_fraction(self, key: str, given: Any) -> int:
        fraction = schema.convert(key, given, schema.NonNegative)
        if fraction > 1:
            schema.refuse(key, given, "give a share of the run, at most 1, such as 0.1 for 10%.")
        if self.total_steps is None:
            raise ConfigError(f"{key} is a share of the run: also give total_steps (--total-steps).", key=key)
        return max(round(fraction * self.total_steps), int(fraction > 0))


def ends_with_the_run(given: Mapping[str, Any]) -> bool:
    """Whether this is a schedule whose decay or cooldown has no end of its own."""
    return _decays_to_the_end(given) or _cools_to_the_end(given)


def needs_total_steps(options: Any) -> bool:
    """Whether any schedule or warm-up among a config's options, or those of its groups, goes by the run's length."""
    if isinstance(options, (list, tuple)):
        return any(map(needs_total_steps, options))
    if not isinstance(options, Mapping):
        return False
    if "schedule" in options:
        return ends_with_the_run(options) or "cooldown_fraction" in options
    warmup = options.get("warmup")
    return (isinstance(warmup, Mapping) and "fraction" in warmup) or needs_total_steps(list(options.values()))


def parse_schedule(given: Mapping[str, Any], length: RunLength, warmup: Warmup | None, key: str = _RATE) -> Schedule:
    """Build the schedule of the option `key`. A `warmup` in front of it may delay its start."""
    try:
        return _parse_schedule(given, length, warmup)
    except ConfigError as error:
        if key == _RATE or not (error.key or "").startswith(_RATE):
            raise
        message, ours = (text.replace(_RATE, key, 1) for text in (str(error), error.key or ""))
        raise ConfigError(message, key=ours, value=error.value, problem=error.problem) from None


def parse_warmup(given: Any, length: RunLength) -> Warmup:
    if not isinstance(given, Mapping):
        problem = "give a mapping, such as {steps: 100, power: 2} or {fraction: 0.1}, or use warmup_steps."
        schema.refuse("warmup", given, problem)
    return schema.parse_record(Warmup, "warmup", _in_steps(Warmup, "warmup", given, length))


def _class_of(given: Mapping[str, Any]) -> type[Schedule] | None:
    return SCHEDULES.get(str(given.get("schedule")).strip().lower())


def _decays_to_the_end(given: Mapping[str, Any]) -> bool:
    cls = _class_of(given)
    needs_one = cls is not None and any(field.name == "decay_steps" for field in dataclasses.fields(cls))
    return needs_one and not given.keys() & {"decay_steps", "decay_epochs"}


def _cools_to_the_end(given: Mapping[str, Any]) -> bool:
    keys = {key for key, value in given.items() if value is not None}
    has_start = keys & {"cooldown_start", "cooldown_start_epochs"}
    return bool(keys & {"cooldown_steps", "cooldown_epochs", "cooldown_fraction"}) and not has_start


def _parse_schedule(given: Mapping[str, Any], length: RunLength, warmup: Warmup | None) -> Schedule:
    cls, name, key = _class_of(given), given.get("schedule"), f"{_RATE}.schedule"
    if name is None:
        raise ConfigError(f"{key} is missing: choose one of {', '.join(SCHEDULES)}.", key=key)
    if cls is None:
        schema.refuse(key, name, schema.choose(name, SCHEDULES))
    values = _in_steps(cls, _RATE, {key: value for key, value in given.items() if key != "schedule"}, length)
    if length.total_steps and ends_with_the_run(given):
        delay = warmup.steps if warmup and warmup.mode == "shift" else 0
        delay += schema.convert(f"{_RATE}.offset", values.get("offset", 0), float)
        end = length.total_steps - delay
        speed = schema.convert(f"{_RATE}.speed", values.get("speed", 1), schema.Count)
        if speed != 1:
            schema.refuse(f"{_RATE}.speed", speed, "give the schedule's lengths too, in its own steps.")
        if end < 1:
            problem = f"the decay only starts at step {delay:g}. Run for longer."
            schema.refuse("total_steps", length.total_steps, problem)
        if _decays_to_the_end(given):
            values["decay_steps"] = end
        if _cools_to_the_end(given):
            values["cooldown_start"] = _cooldown_start(values["cooldown_steps"], end)
    return schema.parse_record(cls, _RATE, values, f"the {cls.name} schedule")


def _cooldown_start(given: Any, end: float) -> float:
    key = f"{_RATE}.cooldown_steps"
    steps = schema.convert(key, given, Length)
    if steps > end:
        problem = f"the run has only {end:g} steps after any warm-up and offset. Shorten it, or run for longer."
        schema.refuse(key, given, problem)
    return end - steps


def _in_steps(cls: type, key: str, given: Mapping[str, Any], length: RunLength) -> dict[str, Any]:
    fields = dataclasses.fields(cls)
    units = {"epochs": length.from_epochs, "fraction": length.from_fraction}
    others = {f.metadata[unit]: (f.name, units[unit]) for f in fields for unit in units if unit in f.metadata}
    owner = f"the {cls.name} schedule" if issubclass(cls, Schedule) else key
    schema.check_keys(given, [*(f.name for f in fields), *others], owner, f"{key}.")
    result = dict(given)
    stated_as = {name: name for name in given}
    for other, (steps, to_steps) in others.items():
        if other in given:
            if stated_as.setdefault(steps, other) != other:
                schema.refuse(f"{key}.{other}", given[other], f"{stated_as[steps]} is set too; keep one of them.")
            result[steps] = to_steps(f"{key}.{other}", result.pop(other))
    return result
