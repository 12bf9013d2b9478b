"""A config's `tune` section: what to search, and how."""

from __future__ import annotations

import copy
import json
import re
from dataclasses import dataclass
from typing import Any, Mapping, Optional

from typing_extensions import Literal

from ipu_optim import optimizers, passwords, registry, schema  # noqa: F401  (importing the optimizers registers them)
from ipu_optim.config.document import Place
from ipu_optim.config.overrides import group_position
from ipu_optim.schema import REQUIRED, Count, Positive, Steps, option, refuse
from ipu_optim.spec.options import Options
from ipu_optim.training import settings, task


@dataclass(frozen=True)
class Dimension:
    """One option to search: its choices, or a range."""

    choices: Optional[list] = option(None, "The values to choose from.")
    low: Optional[float] = option(None, "The least value.")
    high: Optional[float] = option(None, "The greatest value.")
    log: bool = option(False, "Whether each order of magnitude is as likely as the next.")
    step: Optional[Positive] = option(None, "The distance between values. A whole one makes them integers.")
    when: Optional[dict] = option(None, "Search this only when earlier keys have these values.")

    def applies(self, chosen: Mapping[str, Any]) -> bool:
        wanted = {key: value if isinstance(value, list) else [value] for key, value in (self.when or {}).items()}
        return all(key in chosen and chosen[key] in values for key, values in wanted.items())

    def suggest(self, trial: Any, key: str) -> Any:
        if self.choices:
            trials = trial.study.get_trials(deepcopy=False)
            known = next((each.distributions[key] for each in trials if key in each.distributions), None)
            # A study cannot change its choices, and one from before version 0.3 has them in clear.
            in_clear = list(map(_storable, self.choices))
            is_older = list(getattr(known, "choices", ())) == in_clear
            return self.value_of(key, trial.suggest_categorical(key, in_clear if is_older else self._stored(key)))
        assert self.low is not None and self.high is not None
        if self.step and self.step.is_integer() and self.low.is_integer():
            return trial.suggest_int(key, int(self.low), int(self.high), step=int(self.step), log=self.log)
        return trial.suggest_float(key, self.low, self.high, step=self.step, log=self.log)

    def value_of(self, key: str, stored: Any) -> Any:
        """Return the value that a trial's parameter stands for."""
        if not self.choices:
            return stored
        return (self.choices * 2)[[*self._stored(key), *map(_storable, self.choices)].index(stored)]

    def _stored(self, key: str) -> list[Any]:
        """Return the choices as a study holds them. One with a secret is told from the others by its position."""
        pairs = [(_storable(choice), _storable(passwords.hidden(choice, key))) for choice in self.choices or ()]
        return [whole if shown == whole else f"{shown} (choice {i + 1})" for i, (whole, shown) in enumerate(pairs)]


def _storable(choice: Any) -> Any:
    """A study stores only numbers and strings, so lists and mappings go in as JSON."""
    return json.dumps(choice) if isinstance(choice, (list, Mapping)) else choice


def _space(key: str, value: Any) -> dict[str, Dimension]:
    if not isinstance(value, Mapping) or not value:
        refuse(key, value, "map each option to its choices or range, as in learning_rate: {low: 0.001, high: 0.1}.")
    space: dict[str, Dimension] = {}
    for name, given in value.items():
        where = f"{key}.{name}"
        each = schema.parse_record(Dimension, where, {"choices": given} if isinstance(given, (list, tuple)) else given)
        if each.choices is not None:
            if not each.choices or each != Dimension(each.choices, when=each.when):
                refuse(where, given, "give either some choices or a range.")
        elif each.low is None or each.high is None or each.low >= each.high:
            refuse(where, given, "give a list of choices, or low and a greater high.")
        elif each.log and (each.low <= 0 or each.step not in (None, 1) or (each.step and not each.low.is_integer())):
            refuse(where, given, "with log, low must be above 0, and the only step is 1, for integers.")
        for earlier in set(each.when or ()) - set(space):
            refuse(f"{where}.when", each.when, f"{earlier!r} is not an earlier key of the space. Move it up.")
        space[str(name)] = each
    return space


@dataclass(frozen=True)
class TuneOptions:
    space: Any = option(REQUIRED, "It maps dotted keys of the config to their choices or ranges.", parser=_space)
    trials: Count = option(20, "How many trials the study should have in the end, over all machines.")
    sampler: Literal["tpe", "random", "evolutionary"] = option("tpe", "How values are proposed.")
    population: Optional[Count] = option(None, "The evolutionary sampler's trials per generation.")
    pruner: Literal["median", "halving", "none"] = option("median", "How trials that fall behind are ended early.")
    seed: Steps = option(0, "Seeds the sampler.")
    storage: Optional[str] = option(None, "A database's URL, in SQLAlchemy's form.")
    study: str = option("ipu-optim", "The study's name in that database.")

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]*", self.study):
            refuse("tune.study", self.study, "it also names folders. Use letters, digits and '_.-'.")
        if self.population is not None and (self.sampler != "evolutionary" or self.population < 2):
            refuse("tune.population", self.population, "it needs sampler: evolutionary, and at least 2 trials.")

    def sample(self, trial: Any) -> dict[str, Any]:
        chosen: dict[str, Any] = {}
        for key, dimension in self.space.items():
            if dimension.applies(chosen):
                chosen[key] = dimension.suggest(trial, key)
        return chosen


def tune_options(config: Mapping[str, Any]) -> TuneOptions:
    """Read the section. A misspelt key is refused now, before it fails every trial."""
    options = schema.parse_record(TuneOptions, "tune", config.get("tune") or {})
    own = None if {"task", "task.name"} & set(options.space) else task.options_of(task.find(config["task"]["name"]))
    names = options.space["optimizer"].choices if "optimizer" in options.space else [config.get("optimizer")]
    known = ["optimizer", "task", "task.name", *(o.name for o in schema.options_of(Options))]
    known += [o.name for name in names or () for o in registry.own_options(str(name))]
    known += [f"trainer.{o.name}" for o in schema.options_of(settings.TrainerOptions)]
    known += [f"task.{o.name}" for o in own or ()]
    for key in options.space:
        parts = key.split(".")
        start = ".".join(parts[: 2 if parts[0] in ("task", "trainer") else 1])
        if start in ("trainer.score", "trainer.maximize"):
            refuse("tune.space", key, "all trials must be judged alike. Set it in the trainer section.")
        if start == "groups" and len(parts) > 2 and "groups" not in options.space:
            group_position(config.get("groups"), parts[1], Place(f"tune.space.{key}"))
        if own is not None or parts[0] != "task":
            schema.check_keys({start: key}, known, "the config", "tune.space.")
    return options


def with_values(config: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config of one trial."""
    result = {key: value for key, value in config.items() if key != "tune"}
    for key, value in values.items():
        *parents, last = key.split(".")
        section = result
        if len(parents) > 1 and parents[0] == "groups":
            position = group_position(result.get("groups"), parents[1], Place(f"tune.space.{key}"))
            result["groups"] = list(result["groups"])
            section = result["groups"][position] = dict(result["groups"][position])
            parents = parents[2:]
        for parent in parents:
            inner = section.get(parent)
            if not isinstance(inner, (Mapping, type(None))):
                refuse(
                    f"tune.space.{key}",
                    value,
                    f"{parent} is {schema.brief(inner)} in the config. Make it a mapping there.",
                )
            section[parent] = dict(inner or {})
            section = section[parent]
        section[last] = copy.deepcopy(value)
        result = settings.with_sections(result)
    return result
