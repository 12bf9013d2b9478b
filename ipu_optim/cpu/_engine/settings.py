"""A tree of typed attributes that refuses unknown names, as `IPUConfig` does."""

from __future__ import annotations

import copy
import enum
import json
from typing import Any, Iterator, Mapping

from ipu_optim.errors import suggest


class UnknownSettingError(ValueError, AttributeError):
    """Graphcore raises `ValueError`, and `hasattr` and `copy` need `AttributeError`."""


class Group(dict):
    """The declaration of a category: names and defaults. A default also gives the type."""


class Settings:
    def __init__(self, group: Group, prefix: str = "") -> None:
        values = {
            name: Settings(default, f"{prefix}{name}.") if isinstance(default, Group) else copy.copy(default)
            for name, default in group.items()
        }
        vars(self).update(values, _group=group, _prefix=prefix)

    def __getattr__(self, name: str) -> Any:
        group, prefix = vars(self).get("_group", ()), vars(self).get("_prefix", "")
        raise UnknownSettingError(f"IPUConfig has no setting {prefix + name!r}.{suggest(name, group)}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._group:
            self.__getattr__(name)
        default, key = self._group[name], self._prefix + name
        if isinstance(default, Group):
            raise TypeError(f"{key} is a category. Set one of its settings: {', '.join(default)}.")
        if isinstance(default, list):
            if not all(type(item) is int for item in (value if isinstance(value, (list, tuple)) else [value])):
                raise TypeError(f"{key} must be an int or a list of ints, not {value!r}.")
        elif type(value) is not type(default):
            raise TypeError(f"{key} must be a {type(default).__name__}, not {value!r}.")
        vars(self)[name] = value

    def _leaves(self) -> Iterator[tuple[str, Settings, str]]:
        for name in self._group:
            value = getattr(self, name)
            yield from value._leaves() if isinstance(value, Settings) else [(self._prefix + name, self, name)]

    def to_dict(self) -> dict[str, Any]:
        values = {key: getattr(owner, name) for key, owner, name in self._leaves()}
        return {key: value.value if isinstance(value, enum.Enum) else value for key, value in values.items()}

    def from_dict(self, dct: Mapping[str, Any]) -> None:
        leaves = {key: (owner, name) for key, owner, name in self._leaves()}
        for key, value in dct.items():
            if key not in leaves:
                raise UnknownSettingError(f"IPUConfig has no setting {key!r}.{suggest(key, leaves)}")
            owner, name = leaves[key]
            default = owner._group[name]
            setattr(owner, name, type(default)(value) if isinstance(default, enum.Enum) else value)

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    def from_json(self, json_cfg: str) -> None:
        self.from_dict(json.loads(json_cfg))

    def __repr__(self) -> str:
        return "\n".join(f"{key} = {getattr(owner, name)!r}" for key, owner, name in self._leaves())


def check_poplar_options(key: str, options: Any) -> None:
    """Check the form of options for Poplar, and the values of the two that most programs set."""
    if not isinstance(options, dict) or not all(isinstance(x, str) for item in options.items() for x in item):
        raise TypeError(f"{key} must be a dict of strings to strings, not {options!r}.")
    if options.get("partialsType", "float") not in ("half", "float"):
        raise ValueError(f"{key}: partialsType is {options['partialsType']!r}: give 'half' or 'float'.")
    proportion = options.get("availableMemoryProportion", "0")
    try:
        valid = float(proportion) >= 0
    except ValueError:
        valid = False
    if not valid:
        raise ValueError(f"{key}: availableMemoryProportion is {proportion!r}: give a share such as '0.3'.")
