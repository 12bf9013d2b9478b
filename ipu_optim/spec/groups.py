"""Sets of weights that have options of their own."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Iterator, Mapping, Optional

from ipu_optim import _compat, schema
from ipu_optim.errors import ConfigError
from ipu_optim.spec import catalog, changing
from ipu_optim.spec.algorithm import Algorithm
from ipu_optim.spec.options import Options

_COMMON = (
    "learning_rate",
    "weight_decay",
    "exclude_from_weight_decay",
    "decoupled_decay",
    "decay_with_rate",
    "l2_regularization",
    "state_dtype",
)
"""The options of every factory that a group may set. The others concern the step as a whole."""


def _match(key: str, value: Any) -> tuple[Any, ...]:
    items = list(value) if isinstance(value, (list, tuple)) else [value]
    if not items or not all(isinstance(item, str) or _compat.is_variable(item) for item in items):
        schema.refuse(key, value, "give at least one regular expression or variable.")
    schema.convert(key, [item for item in items if isinstance(item, str)], schema.Patterns)
    return tuple(map(_compat.unwrap, items))


def _name(key: str, value: Any) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"[A-Za-z0-9_.-]+", value)):
        schema.refuse(key, value, 'give text of letters, digits and "_.-", since it becomes part of variable names.')
    return value


_OWN = (
    schema.Option("name", default=None, parser=_name),
    schema.Option("match", doc="Give regular expressions on the names of weights, or variables.", parser=_match),
    schema.Option("learning_rate_scale", Optional[schema.NonNegative], None),
    schema.Option("start_step", schema.Steps, 0),
)


@dataclass(frozen=True, eq=False)
class Group(schema.Settings):
    key: str
    """Where it is among the options, as in `groups.0`."""
    name: str | None
    match: tuple[Any, ...]
    learning_rate_scale: float | None
    start_step: int
    algorithm: Algorithm
    own_values: Mapping[str, Any]
    options: Options
    """The factory's, with the group's laid over them."""
    stated: tuple[str, ...]
    """Which of `optimizer`, its own options and the common ones the group sets."""

    @property
    def title(self) -> str:
        return f"{self.key} ({self.name})" if self.name else self.key

    @property
    def patterns(self) -> list[str]:
        return [item for item in self.match if isinstance(item, str)]

    @property
    def has_rate(self) -> bool:
        return "learning_rate" in self.stated

    def to_config(self) -> dict[str, Any]:
        values = {**vars(self.options), **self.own_values, "optimizer": self.algorithm.name}
        return {**schema.changed(_OWN, vars(self)), **{key: schema.plain(values[key]) for key in self.stated}}


def parse(algorithm: Algorithm, own: Mapping[str, Any], common: Mapping[str, Any]) -> tuple[Group, ...]:
    """Build the groups of a factory, whose options were checked one by one."""
    groups: list[Group] = []
    names = set()
    for number, given in enumerate(common.get("groups", ())):
        group = _group(f"groups.{number}", given, algorithm, own, common)
        if group.name and group.name in names:
            schema.refuse(f"{group.key}.name", group.name, "an earlier group has this name. Choose another.")
        groups.append(group)
        names.add(group.name)
    return tuple(groups)


def _group(
    key: str, given: Mapping[str, Any], usual: Algorithm, own: Mapping[str, Any], common: Mapping[str, Any]
) -> Group:
    with _inside(key):
        name = schema.convert("optimizer", given.get("optimizer"), Optional[str])
        is_usual = name is None or name.strip().lower() == usual.name
        algorithm = usual if is_usual else catalog.find(str(name).strip())
    its_own = [o.name for o in algorithm.own_options]
    spelled = {option.lower(): option for option in its_own}  # Config files have their keys in lower case.
    given = {option if option in its_own else spelled.get(option, option): value for option, value in given.items()}
    given = {option: value for option, value in given.items() if value is not None or option in its_own}
    offered = [o for o in algorithm.all_options if o.name in (*_COMMON, *its_own)]
    _check_keys(key, given, algorithm, [*(o.name for o in (*_OWN, *offered)), "optimizer"])
    basics = schema.parse(_OWN, {o.name: given.pop(o.name) for o in _OWN if o.name in given}, "a group", f"{key}.")
    if basics["learning_rate_scale"] is not None and "learning_rate" in given:
        problem = "the group's learning_rate is set too; keep one of them."
        schema.refuse(f"{key}.learning_rate_scale", basics["learning_rate_scale"], problem)

    # Another algorithm starts from its own defaults: a momentum that suits one need not suit the other.
    wanted = [o for o in offered if o.name in given or (o.name in its_own and not is_usual)]
    values = schema.parse(wanted, {o.name: given[o.name] for o in wanted if o.name in given}, algorithm.name, f"{key}.")
    own = {option: values.pop(option) if option in values else own[option] for option in its_own}
    if "learning_rate" in values:
        values["outputs"] = tuple(None if output == "learning_rate" else output for output in common["outputs"])
    if not is_usual and isinstance(common["state_dtype"], Mapping):  # It names the slots of the factory's algorithm.
        values.setdefault("state_dtype", "float32")
    with _inside(key):
        options = Options.resolve({**common, **values, "groups": ()})
    own = MappingProxyType(changing.resolved(own, options.length))
    return Group(key, **basics, algorithm=algorithm, own_values=own, options=options, stated=tuple(given))


@contextlib.contextmanager
def _inside(group: str) -> Iterator[None]:
    """Make an error about an option one about that option of this group."""
    try:
        yield
    except ConfigError as error:
        if not error.key or error.key.startswith(group) or not str(error).startswith(error.key):
            raise
        key = f"{group}.{error.key}"
        raise ConfigError(f"{group}.{error}", key=key, value=error.value, problem=error.problem) from error.__cause__


def _check_keys(key: str, given: Mapping[str, Any], algorithm: Algorithm, known: list[str]) -> None:
    for option in (o.name for o in schema.options_of(Options)):
        if option in given and option not in known:
            schema.refuse(f"{key}.{option}", given[option], "all groups share this option. Give it to the factory.")
    schema.check_keys(given, known, f"a group with {algorithm.name}", f"{key}.")
