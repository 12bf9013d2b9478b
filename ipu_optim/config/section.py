"""What a dialect reads from: typed settings that remember the user's own keys, for messages and for `explain`."""

from __future__ import annotations

import difflib
from dataclasses import dataclass, field
from typing import Any, Callable, Collection, Iterable, Mapping, NamedTuple, NoReturn, Tuple

from ipu_optim import schema
from ipu_optim.config.document import Document, KeyPath, Place, is_comment, lookup, normalize_key
from ipu_optim.config.refusals import Refusal
from ipu_optim.errors import ConfigError, shortened, suggest

Declaration = Mapping[str, Tuple[Any, Any]]
"""The type and the default of each key of a section."""
MOST_WARNINGS = 50
_MOST_COMPARED = 2000


class Request(NamedTuple):
    """What the caller passed besides the config."""

    optimizer: str | None = None
    total_steps: int | None = None
    num_examples: int | None = None
    has_base: bool = False
    has_rate: bool = False
    """The caller supplies the rate, so the config's schedule is not needed."""
    options: frozenset[str] = frozenset()
    """The native options that the caller sets, and the dotted keys inside them."""
    replaces_rate: bool = False
    """The caller gives `learning_rate` itself, so no factor of the app's applies to it."""


@dataclass
class Findings:
    """What a dialect has to say of a config."""

    warnings: list[str] = field(default_factory=list)
    """Surprises in a result that is right, such as a setting that its own program does not use either."""
    refusals: list[Refusal] = field(default_factory=list)


class Origin(NamedTuple):
    """A key of the user's, as it is spelled there."""

    key: str
    value: Any
    place: Place


class Traced(NamedTuple):
    """A native value, and the keys that it was worked out from. With none, it is the app's default."""

    value: Any
    origins: tuple[Origin, ...]


def readable(warnings: Iterable[str]) -> list[str]:
    """Return each warning once, and no more of them than a person would read."""
    distinct = list(dict.fromkeys(warnings))
    rest = ["There are more warnings than these. Is this the right file?"] if len(distinct) > MOST_WARNINGS else []
    return [*map(shortened, distinct[:MOST_WARNINGS]), *rest]


def argument(name: str) -> str:
    """Name an argument of `from_config` for both kinds of user."""
    return f"{name}= (--{name.replace('_', '-')})"


class Section:
    """One mapping of a config. Keys are found in any letter case, and null is the same as absent."""

    def __init__(self, document: Document, findings: Findings, keys: tuple[Any, ...] = ()) -> None:
        self._document, self._findings, self._keys = document, findings, keys
        self._declared: Declaration = {}
        self._spelling: dict[str, Any] = {}
        self.data: dict[Any, Any] = lookup(document.data, *keys) or {}
        for key, value in self.data.items():
            first = self._spelling.setdefault(normalize_key(key), key)
            if first != key and not is_comment(key) and schema.key_of(self.data[first]) != schema.key_of(value):
                both = f"{first}: {schema.brief(self.data[first], key)} and {key}: {schema.brief(value, key)}"
                self.place(first).fail(f"{self.name(first)} is set twice, as {both}. Keep one of them.")

    def __contains__(self, key: str) -> bool:
        return self.raw(key) is not None

    def __getitem__(self, key: str) -> Any:
        annotation, default = self._declared[key]
        if key in self:
            return self.convert(key, self.raw(key), annotation)
        if default is schema.REQUIRED:
            self.missing(key, "Set it.")
        if default and self.mentions(key):
            self.warn(key, f"is empty, so the app's default is used: {schema.brief(default)}.")
        return default

    def declare(self, declaration: Declaration) -> Section:
        self._declared = {**self._declared, **declaration}
        return self

    def raw(self, key: str) -> Any:
        return self.data.get(self._spelling.get(normalize_key(key), key))

    def mentions(self, key: str) -> bool:
        """Whether the key is there, even as null."""
        return normalize_key(key) in self._spelling

    def section(self, key: str) -> Section:
        if key in self and not isinstance(self.raw(key), dict):
            self.refuse(key, "expected a mapping.")
        return Section(self._document, self._findings, (*self._keys, self._spelling.get(normalize_key(key), key)))

    def unpacked(self, unpack: Callable[[Any], Any]) -> Section:
        """Pass each value through `unpack`, for a program that wraps some of them."""
        self.data = {key: unpack(value) for key, value in self.data.items()}
        return self

    def blank(self) -> Section:
        """Return a section with no keys, in which every setting has its default."""
        return Section(Document({}, self._document.source, {}), self._findings)

    def convert(self, key: str, value: Any, annotation: Any) -> Any:
        try:
            return schema.convert(self.name(key), value, annotation)
        except ConfigError as error:
            raise self.place(key).blamed(error) from None

    def choice(self, key: str, known: Collection[str]) -> str:
        """Return the one of the `known` names that the key gives, in any letter case."""
        name = normalize_key(self[key])
        if name not in known:
            self.refuse(key, schema.choose(name, known))
        return name

    def optimizer(self, key: str, known: Collection[str], request: Request) -> str | None:
        """Return the app's name of the optimizer to translate. None: the caller replaces one that we lack."""
        name = normalize_key(self[key])
        if request.optimizer in known:
            return request.optimizer
        if name not in known and not request.optimizer:
            fix = f"Use one of {', '.join(known)}, or replace it by passing {argument('optimizer')}."
            self.refuse(key, f"there is no such optimizer here.{suggest(name, known)} {fix}")
        return name if name in known else None

    def take(self, key: str) -> Traced:
        return self.trace(self[key], key)

    def trace(self, value: Any, *sources: str | Traced) -> Traced:
        """Mark `value` as worked out from these keys, and from whatever these other values were."""
        origins: list[Origin] = []
        for source in sources:
            if isinstance(source, Traced):
                origins += source.origins
            elif source in self:
                origins.append(self.origin(source))
        return Traced(value, tuple({origin.key: origin for origin in origins}.values()))

    def origin(self, key: str) -> Origin:
        return Origin(self.name(key), self.raw(key), self.place(key))

    def name(self, key: str) -> str:
        return ".".join(map(str, (*self._keys, self._spelling.get(normalize_key(key), key))))

    def place(self, key: str) -> Place:
        path: KeyPath = tuple(map(normalize_key, (*self._keys, key)))
        return self._document.place(path)

    def refuse(self, key: str, problem: str) -> NoReturn:
        value = self.raw(key) if key in self or key not in self._declared else self._declared[key][1]
        default = "" if self.mentions(key) else " (the default)"
        message = f"{self.name(key)}: {schema.brief(value, key)}{default} is not valid: {problem}"
        self.place(key).fail(message, key=self.name(key), value=value, problem=problem)

    def missing(self, key: str, fix: str) -> NoReturn:
        self.lacks([self.name(key)], fix)

    def lacks(self, names: list[str], fix: str) -> NoReturn:
        verb = "is" if len(names) == 1 else "are"
        Place(self._document.source).fail(f"{' and '.join(names)} {verb} missing. {fix}", key=names[0])

    def warn(self, key: str, problem: str) -> None:
        """Warn of a key, where the result is right all the same. `problem` goes on from its name and value."""
        value = f": {schema.brief(self.raw(key), key)}" if key in self else ""
        self._findings.warnings.append(self.place(key).says(f"{self.name(key)}{value} {problem}"))

    def cannot_honour(self, key: str, problem: str, *, can_be_ignored: bool = True, is_misspelt: bool = False) -> None:
        """Record that the config is to be refused for this key. `problem` goes on from its name and value."""
        self._findings.refusals.append(Refusal(*self.origin(key), problem, can_be_ignored, is_misspelt))

    def undeclared(self) -> list[str]:
        """Return the keys that are set and not declared. Those that start with `_` are comments."""
        declared = set(map(normalize_key, self._declared))
        return [key for key in self._spelling if key in self and key not in declared and not is_comment(key)]

    def check_closed(self, *, is_replaced: bool = False) -> Section:
        """Check a section in which every key concerns the update.

        Args:
            is_replaced: Whether these are the settings of an optimizer that we lack, and that the caller replaces.
        """
        unknown = self.undeclared()
        for key in unknown[: MOST_WARNINGS + 1]:
            if self._refuse_if_misspelt(key, 0.8):
                continue
            if is_replaced:
                self.warn(key, "is not used: it belongs to the optimizer that is replaced.")
            else:
                self.cannot_honour(key, "cannot be honoured: it has no counterpart here.")
        return self.declare(dict.fromkeys(unknown, (Any, None)))

    def check_complete(self) -> Section:
        """Name all required keys that are absent at once."""
        absent = [key for key, (_, default) in self._declared.items() if default is schema.REQUIRED and key not in self]
        if absent:
            self.lacks([*map(self.name, absent)], "Set it." if len(absent) == 1 else "Set them.")
        return self

    def check_open(self) -> Section:
        """Check a section that also holds the model's and the program's settings, for slips of the pen."""
        for key in self.undeclared()[:_MOST_COMPARED]:
            self._refuse_if_misspelt(key, 0.85)
        return self

    def _refuse_if_misspelt(self, key: str, cutoff: float) -> bool:
        """Refuse a key that resembles a setting which is absent, and return whether it does."""
        absent = [name for name in self._declared if name not in self]
        meant = difflib.get_close_matches(key, absent, 1, cutoff)
        if meant:
            problem = f"is not valid: there is no such setting. Did you mean {meant[0]!r}?"
            self.cannot_honour(key, problem, is_misspelt=True)
        return bool(meant)
