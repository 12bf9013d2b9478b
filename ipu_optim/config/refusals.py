"""Settings that cannot be honoured, and `ignore`, with which a user reads a config without them.

A dialect records a refusal and goes on, so that one error names them all and `explain` can still describe the file.
"""

from __future__ import annotations

from typing import Any, Iterable, NamedTuple, Sequence, Tuple

from ipu_optim import schema
from ipu_optim.config.document import Document, KeyPath, Place, lookup, normalize_key
from ipu_optim.errors import ConfigError, listed, shortened, suggest

_MOST_SPELLED_OUT = 3
_MOST_SUGGESTED_FROM = 2000


class Refusal(NamedTuple):
    key: str
    """As the user spells it, with dots between levels."""
    value: Any
    """None if the trouble is that the key is absent."""
    place: Place
    problem: str
    """The cause, as a sentence that goes on from the key and its value."""
    can_be_ignored: bool = True
    """If not, `problem` has another way out."""
    is_misspelt: bool = False

    def __str__(self) -> str:
        value = "" if self.value is None else f": {schema.brief(self.value, self.key.rpartition('.')[2])}"
        aim = "accept that" if self.value is None else "go on without it"
        way_out = f" To {aim}, pass ignore=[{self.key!r}] (--ignore {self.key})." * self.can_be_ignored
        return shortened(self.place.says(f"{self.key}{value} {self.problem}{way_out}"))


def raise_if_any(refusals: Sequence[Refusal]) -> None:
    if not refusals:
        return
    lines = [str(refusal) for refusal in refusals[:_MOST_SPELLED_OUT]]
    others = [refusal.key for refusal in refusals[_MOST_SPELLED_OUT:]]
    if others:
        lines.append(f"Also refused: {listed(others, 5)}. `ipu-optim explain` gives the reasons.")
    key, value, place, problem, *_ = refusals[0]
    raise ConfigError("\n".join(lines), key=key, value=value, problem=problem, source=place.source) from None


class Ignored:
    """The keys that the user gave as `ignore`. Each is a dotted path, or the end of one."""

    def __init__(self, keys: str | Iterable[str] | None) -> None:
        keys = () if keys is None else keys
        is_several = isinstance(keys, Iterable) and not isinstance(keys, str)
        self._keys: tuple[str, ...] = schema.convert("ignore", list(keys) if is_several else [keys], Tuple[str, ...])

    def removed_from(self, document: Document) -> Document:
        if not self._keys:
            return document
        copy = Document.of(document.data)
        for path in [self._path_of(key, copy) for key in self._keys]:
            parent = (path and lookup(copy.data, *path[:-1])) or {}
            for spelling in [key for key in parent if normalize_key(key) == path[-1]]:
                del parent[spelling]
        return document._replace(data=copy.data)

    def lifted(self, refusals: Sequence[Refusal], document: Document) -> list[Refusal]:
        """Return the refusals that stand. `document` still has the ignored keys."""
        whole = Document.of(document.data, document.source) if self._keys else document
        for key in self._keys:
            if not (self._path_of(key, whole) or any(_lifts(key, refusal) for refusal in refusals)):
                known = [path[-1] for path in whole.places][:_MOST_SUGGESTED_FROM]
                fix = suggest(key.rpartition(".")[2], known) or " Remove it."
                message = f"ignore: {schema.brief(key)} is not valid: the config has no such key.{fix}"
                Place(document.source).fail(message, key="ignore", value=key)
        return [refusal for refusal in refusals if not any(_lifts(key, refusal) for key in self._keys)]

    @staticmethod
    def _path_of(key: str, document: Document) -> KeyPath:
        """Return the one path that `key` means, or an empty one."""
        found = {".".join(path): path for path in document.places if "" not in path and _means(key, ".".join(path))}
        if normalize_key(key) in found:
            return found[normalize_key(key)]
        if len(found) > 1:
            problem = f"the config has it more than once. Give one of {listed(list(found), 5)}."
            schema.refuse("ignore", key, problem)
        return next(iter(found.values()), ())


def _means(key: str, dotted: str) -> bool:
    return f".{normalize_key(dotted)}".endswith(f".{normalize_key(key)}")


def _lifts(key: str, refusal: Refusal) -> bool:
    return refusal.can_be_ignored and _means(key, refusal.key)
