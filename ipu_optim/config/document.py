"""A config as plain data, with the place that each key came from."""

from __future__ import annotations

from typing import Any, Dict, Mapping, NamedTuple, NoReturn, Tuple

from ipu_optim.errors import ConfigError
from ipu_optim.schema import brief, key_of

MAX_BYTES = 1_000_000
MAX_DEPTH = 50
MAX_VALUES = 200_000
"""Counted after aliases and merges are expanded. In YAML, each 100 characters of a text count as one more."""

KeyPath = Tuple[str, ...]
"""The keys from the top down, each normalized."""


def normalize_key(key: object) -> str:
    """Return the spelling by which keys are compared: `Learning-Rate` is `learning_rate`."""
    return str(key).strip().lower().replace("-", "_")


def is_comment(key: object) -> bool:
    """JSON has no comments, so people write them under keys that start with `_`, often under one key many times."""
    return str(key).startswith("_")


class Place(NamedTuple):
    source: str = ""
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.source}, line {self.line}" if self.line else self.source

    def says(self, message: str) -> str:
        return f"{self}: {message}" if self.source else message

    def fail(self, message: str, **fields: Any) -> NoReturn:
        raise self.blamed(ConfigError(message, **fields)) from None

    def blamed(self, error: ConfigError) -> ConfigError:
        """Return the same error, with this place in front."""
        fields: dict[str, Any] = {"key": error.key, "value": error.value, "problem": error.problem}
        return ConfigError(self.says(str(error)), **fields, source=self.source or error.source)


def too_deep(place: Place) -> NoReturn:
    place.fail(f"it is nested more than {MAX_DEPTH} levels deep, which is the limit. Flatten it.")


def too_many(place: Place) -> NoReturn:
    place.fail(f"with aliases expanded it has more than {MAX_VALUES:,} values, which is the limit. Remove some.")


class Table(Dict[Any, Any]):
    """A mapping as a parser builds it, with the line of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[Any, int | None] = {}

    def add(self, key: Any, value: Any, place: Place) -> None:
        if key in self and not is_comment(key) and not _same(value, self[key], place.source):
            first = f"to {brief(self[key], key)} on line {self.lines[key]}"
            place.fail(f"{key} is set twice: {first}, and here to {brief(value, key)}. Keep one of them.")
        self[key] = value
        self.lines[key] = place.line


class Document(NamedTuple):
    data: Any
    source: str
    places: Mapping[KeyPath, Place]

    @classmethod
    def of(cls, tree: Any, source: str = "") -> Document:
        """Copy the mappings and lists of `tree`, within the limits. Anything else in it is kept as it is."""
        places: dict[KeyPath, Place] = {}
        count = 0

        def copy(value: Any, path: KeyPath, place: Place) -> Any:
            nonlocal count
            count += 1
            if count > MAX_VALUES:
                too_many(place)
            if len(path) > MAX_DEPTH:
                too_deep(place)
            if isinstance(value, (list, tuple)):
                return [copy(item, (*path, ""), place) for item in value]
            if not isinstance(value, Mapping):
                return value
            result = {}
            for key, item in value.items():
                inner = (*path, normalize_key(key))
                places[inner] = Place(source, value.lines.get(key) if isinstance(value, Table) else None)
                result[key] = copy(item, inner, places[inner])
            return result

        return cls(copy(tree, (), Place(source)), source, places)

    def place(self, path: KeyPath) -> Place:
        """Return where the key is, or else the nearest section around it."""
        while path and path not in self.places:
            path = path[:-1]
        return self.places.get(path, Place(self.source))

    def inside(self, key: Any) -> Document:
        """Return the document under one of the top-level keys."""
        places = {
            path[1:]: place for path, place in self.places.items() if len(path) > 1 and path[0] == normalize_key(key)
        }
        return Document(self.data[key], self.source, places)

    def under(self, key: str) -> Document:
        """Return a document that has this one under `key`."""
        return Document({key: self.data}, self.source, {(key, *path): place for path, place in self.places.items()})

    def over(self, base: Document) -> Document:
        """Return `base` with this document laid over it, mapping by mapping."""
        return Document(_merged(base.data, self.data), self.source, {**base.places, **self.places})


class Normalized(Dict[str, Any]):
    """A mapping whose keys are normalized, so that finding one, or its absence, takes no search."""

    def __init__(self, mapping: Mapping[Any, Any]) -> None:
        super().__init__((normalize_key(key), value) for key, value in mapping.items())


def find_key(mapping: Mapping[Any, Any], name: object) -> Any:
    """Return the mapping's own spelling of a key, or `name` if it has none."""
    if name in mapping or isinstance(mapping, Normalized):
        return name
    wanted = normalize_key(name)
    return next((key for key in mapping if normalize_key(key) == wanted), name)


def lookup(data: Any, *path: str) -> Any:
    """Return the value at a path of keys in any spelling, or None."""
    for name in path:
        data = data.get(find_key(data, name)) if isinstance(data, Mapping) else None
    return data


def _merged(base: Any, top: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(top, dict)):
        return top
    schedules = [lookup(each, "schedule") for each in (base, top)]
    if all(schedules) and normalize_key(schedules[0]) != normalize_key(
        schedules[1]
    ):  # One schedule's options do not fit another.
        return top
    below = {normalize_key(key): value for key, value in base.items()}
    replaced = set(map(normalize_key, top))
    kept = {key: value for key, value in base.items() if normalize_key(key) not in replaced}
    return {**kept, **{key: _merged(below.get(normalize_key(key)), value) for key, value in top.items()}}


def _same(first: Any, second: Any, source: str) -> bool:
    if first is second:  # Two aliases of one anchor need no expanding.
        return True
    return bool(key_of(Document.of(first, source).data) == key_of(Document.of(second, source).data))
