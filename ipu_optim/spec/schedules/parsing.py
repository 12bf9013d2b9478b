"""From the mappings in a config to schedules, with lengths in epochs turned into steps."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping, NamedTuple, Tuple

from ipu_optim import schema
from ipu_optim.errors import ConfigError
from ipu_optim.spec.schedules.decay import SCHEDULES, Schedule
from ipu_optim.spec.schedules.warmup import Warmup


class RunLength(NamedTuple):
    """What is known of a run's size."""

    total_steps: int | None
    num_examples: int | None
    batch_size: int | None

    def to_steps(self, key: str, epochs: Any) -> Any:
        if self.num_examples is None or self.batch_size is None:
            fix = "also give num_examples, and batch_size (examples per update)."
            raise ConfigError(f"{key} is in epochs: {fix}", key=key)
        if isinstance(epochs, (list, tuple)):
            return [self.to_steps(key, each) for each in schema.convert(key, epochs, Tuple[float, ...])]
        return round(schema.convert(key, epochs, schema.NonNegative) * self.num_examples / self.batch_size)


def ends_with_the_run(given: Mapping[str, Any]) -> bool:
    """Whether this is a schedule that needs a length and has none of its own."""
    cls = SCHEDULES.get(str(given.get("schedule")).strip().lower())
    needs_one = cls is not None and any(field.name == "decay_steps" for field in dataclasses.fields(cls))
    return needs_one and not given.keys() & {"decay_steps", "decay_epochs"}


def parse_schedule(given: Mapping[str, Any], length: RunLength, warmup: Warmup | None) -> Schedule:
    open_ended, given = ends_with_the_run(given), dict(given)
    name = given.pop("schedule", None)
    cls = SCHEDULES.get(str(name).strip().lower())
    if name is None:
        raise ConfigError(
            f"learning_rate.schedule is missing: choose one of {', '.join(SCHEDULES)}.", key="learning_rate.schedule"
        )
    if cls is None:
        schema.refuse("learning_rate.schedule", name, schema.choose(name, SCHEDULES))
    given = _in_steps(cls, "learning_rate", given, length)
    if length.total_steps and open_ended:
        delay = warmup.steps if warmup and warmup.mode == "shift" else 0
        delay += schema.convert("learning_rate.offset", given.get("offset", 0), float)
        if delay + 1 > length.total_steps:
            schema.refuse(
                "total_steps", length.total_steps, f"the decay only starts at step {delay:g}. Run for longer."
            )
        given["decay_steps"] = length.total_steps - delay
    return schema.parse_record(cls, "learning_rate", given, f"the {cls.name} schedule")


def parse_warmup(given: Any, length: RunLength) -> Warmup:
    if not isinstance(given, Mapping):
        schema.refuse("warmup", given, "give a mapping, such as {steps: 100, power: 2}, or use warmup_steps.")
    return schema.parse_record(Warmup, "warmup", _in_steps(Warmup, "warmup", given, length))


def _in_steps(cls: type, key: str, given: Mapping[str, Any], length: RunLength) -> dict[str, Any]:
    fields = dataclasses.fields(cls)
    in_epochs = {f.metadata["epochs"]: f.name for f in fields if "epochs" in f.metadata}
    owner = f"the {cls.name} schedule" if issubclass(cls, Schedule) else key
    schema.check_keys(given, [*(f.name for f in fields), *in_epochs], owner, f"{key}.")
    result = dict(given)
    for epochs, steps in in_epochs.items():
        if epochs in given:
            if steps in given:
                schema.refuse(f"{key}.{epochs}", given[epochs], f"{steps} is set too; keep one of them.")
            result[steps] = length.to_steps(f"{key}.{epochs}", result.pop(epochs))
    return result
