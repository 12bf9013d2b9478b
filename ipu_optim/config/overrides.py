"""Settings of the form `key.subkey=value`, as the command line gives them."""

from __future__ import annotations

from typing import Any, Iterable, Mapping, NamedTuple

from ipu_optim import schema
from ipu_optim.config.document import Document, KeyPath, Place, find_key, lookup, normalize_key
from ipu_optim.config.formats import yaml_text

COMMAND_LINE = Place("--set")


class Setting(NamedTuple):
    keys: tuple[str, ...]
    value: Any

    @classmethod
    def parse(cls, text: str) -> Setting:
        key, equals, value = text.partition("=")
        keys = tuple(part.strip() for part in key.split("."))
        place = Place(f"--set {schema.brief(text)}")
        if not equals or not all(keys) or "://" in key:  # The first `=` then belongs to a URL.
            place.fail("write it as key=value, as in learning_rate.initial=0.1.")
        if not value.strip():
            place.fail(f"the value is missing. To unset the key, write {key}=null.")
        return cls(keys, yaml_text.parse_value(value, place.source))

    @property
    def path(self) -> KeyPath:
        return tuple(map(normalize_key, self.keys))

    def apply(self, config: dict[Any, Any]) -> dict[Any, Any]:
        """Change `config` in place, and return the mapping that holds the key.

        A single value on the way, such as a constant rate, gives way to a mapping.
        """
        *parents, last = self.keys
        place = Place(f"--set {'.'.join(self.keys)}")
        if self.path[0] == "groups" and len(parents) > 1:
            groups = lookup(config, "groups")
            config, parents = groups[group_position(groups, parents[1], place)], parents[2:]
        for parent in parents:
            key = find_key(config, parent)
            if isinstance(config.get(key), list):
                place.fail(f"{key} is a list. Set all of it, as in {key}=[1,2].")
            if not isinstance(config.get(key), dict):
                config[key] = {}
            config = config[key]
        config[find_key(config, last)] = self.value
        return config


def group_position(groups: Any, label: str, place: Place) -> int:
    """Find the group that a dotted key such as `groups.head.start_step` means: by its name, or else its position."""
    listed = {i: group for i, group in enumerate(groups if isinstance(groups, list) else ()) if isinstance(group, dict)}
    names = {normalize_key(group["name"]): i for i, group in listed.items() if group.get("name")}
    known = {**{str(i): i for i in listed}, **names}
    if normalize_key(label) not in known:
        place.fail(f"there is no group {label!r}: {schema.choose(label, known) if known else 'the config has none.'}")
    return known[normalize_key(label)]


def apply_settings(config: Mapping[str, Any], settings: Iterable[str]) -> dict[str, Any]:
    """Return a copy of `config` with each setting applied. Values are read as YAML."""
    return with_settings(Document.of(config), map(Setting.parse, settings)).data


def with_settings(document: Document, settings: Iterable[Setting]) -> Document:
    data, places = Document.of(document.data).data, dict(document.places)
    for setting in settings:
        setting.apply(data)
        places = {path: place for path, place in places.items() if path[: len(setting.path)] != setting.path}
        places[setting.path] = COMMAND_LINE
    return Document(data, document.source, places)
