"""Typed options: declared once, then checked, documented and written back from that declaration."""

from __future__ import annotations

import dataclasses
import inspect
import math
import re
import reprlib
from typing import Any, Callable, Collection, Mapping, NamedTuple, NoReturn, Sequence, Tuple, TypeVar

import msgspec
import numpy as np
from typing_extensions import Annotated, Literal, get_args, get_origin, get_type_hints

from ipu_optim import passwords
from ipu_optim.errors import ConfigError, suggest

Positive = Annotated[float, msgspec.Meta(gt=0)]
NonNegative = Annotated[float, msgspec.Meta(ge=0)]
Fraction = Annotated[float, msgspec.Meta(ge=0, lt=1)]
Count = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
Steps = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Patterns = Annotated[Tuple[str, ...], "regular expressions"]
MAY_MATCH_NOTHING = "(?!)"
"""A pattern that is found in no name. A list that has it need not match any weight."""

REQUIRED: Any = inspect.Parameter.empty
"""The default of an option that has none. Unlike a bare field, it may follow fields with defaults."""
Parser = Callable[[str, Any], Any]
Record = TypeVar("Record")

FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9_]*)(?:\.[0-9_]*)?|\.[0-9][0-9_]*)(?:[eE][-+]?[0-9]+)?\Z")

_TYPE_WORDS = {
    "float": "a number",
    "int": "a whole number",
    "bool": "true or false",
    "str": "text",
    "array": "a list",
    "object": "a mapping",
}
_FLOAT32 = np.finfo(np.float32)
_declared: dict[type, tuple[Option, ...]] = {}


class Option(NamedTuple):
    name: str
    type: Any = Any
    default: Any = REQUIRED
    doc: str = ""
    parser: Parser | None = None
    """Takes the key and the value, for an option that its type alone cannot check."""
    accepts: str = ""
    """What that parser takes, as an annotation for the stub."""


def option(default: Any, doc: str, *, parser: Parser | None = None, accepts: str = "", **metadata: Any) -> Any:
    """Declare a field of a frozen dataclass as an option."""
    return dataclasses.field(default=default, metadata={"doc": doc, "parser": parser, "accepts": accepts, **metadata})


def options_of(cls: type) -> tuple[Option, ...]:
    """Return the options that a dataclass declares."""
    if cls not in _declared:
        hints = get_type_hints(cls, include_extras=True)
        _declared[cls] = tuple(
            Option(f.name, hints[f.name], f.default, f.metadata["doc"], f.metadata["parser"], f.metadata["accepts"])
            for f in dataclasses.fields(cls)
        )
    return _declared[cls]


class _WithoutPasswords(reprlib.Repr):
    """Hides only what it shows: a value may be too large to walk, or hold itself."""

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, Mapping):  # Any but a plain dict would be spelled out by its own repr.
            return self.repr_dict({key: _shown(item, key) for key, item in x.items()}, level)
        return super().repr1(passwords.hidden(x) if isinstance(x, str) else x, level)


def _shown(value: object, key: object) -> object:
    return passwords.MASK if passwords.is_secret(key) and value is not None else value


def brief(value: object, key: object = "") -> str:
    """Return the repr of a value, perhaps of that `key`, with no secret, and cut to a length that suits a message."""
    short = _WithoutPasswords()
    short.maxstring = short.maxother = 80
    try:
        return short.repr(_shown(value, key))
    except ValueError:  # An integer with too many digits to print.
        return "..."


def refuse(key: str, value: object, problem: str) -> NoReturn:
    """Raise the error for a bad value."""
    raise ConfigError(f"{key}: {brief(value, key)} is not valid: {problem}", key=key, value=value, problem=problem)


def choose(given: object, known: Collection[str]) -> str:
    """Return the fix for a name that is not among the `known` ones."""
    return f"choose one of {', '.join(known)}.{suggest(given, known)}"


def convert(key: str, value: Any, annotation: Any) -> Any:
    """Return `value` as the annotated type. Numbers may be quoted, and choices are in any letter case."""
    if annotation is Any:
        return value
    given = value = value.tolist() if isinstance(value, (np.generic, np.ndarray)) else value
    alternatives = (annotation, *get_args(annotation))
    if takes_patterns(annotation) and value is not None:
        return _patterns(key, value)
    choices = [choice for a in alternatives if get_origin(a) is Literal for choice in get_args(a)]
    if isinstance(value, str):
        words = [*choices, None] if type(None) in alternatives and str not in alternatives else choices
        value = next((word for word in words if str(word).lower() == value.strip().lower()), value)
    try:
        value = msgspec.convert(_respelled(value, annotation), annotation, strict=False)
    except (OverflowError, SystemError):  # msgspec raises either for an integer that no float can hold.
        refuse(key, given, "it is too large.")
    except (ValueError, msgspec.ValidationError) as error:
        if choices:
            refuse(key, given, f"choose one of {', '.join(map(repr, choices))}.{suggest(given, map(str, choices))}")
        refuse(key, given, _in_words(str(error), given))
    except TypeError:  # A class that cannot be built from plain data.
        if isinstance(annotation, type) and not isinstance(value, annotation):
            refuse(key, given, f"expected a {annotation.__name__}.")
    for number in value if isinstance(value, (tuple, list)) else (value,):
        if isinstance(number, float) and not (math.isfinite(number) and abs(number) <= float(_FLOAT32.max)):
            refuse(key, given, "expected a finite number that float32 can hold.")
    return value


def takes_patterns(annotation: Any) -> bool:
    return Patterns in (annotation, *get_args(annotation))


def _respelled(value: Any, annotation: Any) -> Any:
    """Read a quoted number or flag in the spellings that msgspec does not know, such as `.5` and `yes`."""
    kinds = _scalar_types(annotation)
    if isinstance(value, (list, tuple)) and get_origin(annotation) is not None and str not in kinds:
        return [_respelled(item.item() if isinstance(item, np.generic) else item, annotation) for item in value]
    if not isinstance(value, str) or str in kinds or Any in kinds:
        return value
    text = value.strip().lower()
    if bool in kinds and text in FLAGS:
        return FLAGS[text]
    return number_in(text) if kinds & {int, float} and number_in(text) is not None else value


def _scalar_types(annotation: Any) -> set[Any]:
    if get_origin(annotation) is None:
        return {annotation} if isinstance(annotation, type) or annotation is Any else set()
    return set().union(*map(_scalar_types, get_args(annotation)))


def number_in(text: str) -> int | float | None:
    """Return the decimal number that `text` spells. `010` is none, since YAML takes it for 8 and people for 10."""
    if len(text) > 100 or not NUMBER.match(text):
        return None
    digits = text.replace("_", "")
    return int(digits) if digits.lstrip("+-").isdigit() else float(digits)


def _in_words(message: str, given: Any) -> str:
    """Reword one of msgspec's messages for someone who is editing a config."""
    message = re.sub(r", got `\w+`| \| null", "", message).replace("Expected", "expected")
    message = re.sub(r" - at `\$\[(\d+)\]`", lambda match: f" as item {int(match[1]) + 1}", message)
    message = re.sub(r"`(\w+)`", lambda match: _TYPE_WORDS.get(match[1], match[1]), message).replace("`", "")
    if isinstance(given, str) and "number" in message and re.fullmatch(r"[-+]?\d[\d.,' %e+-]*", given.strip(), re.I):
        message += ", written like 1500, 0.001 or 1e-3: no commas, spaces, percent sign or leading zeros"
    return f"{message}."


def _patterns(key: str, value: Any) -> tuple[str, ...]:
    patterns = convert(key, [value] if isinstance(value, str) else value, Tuple[str, ...])
    for pattern in patterns:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            refuse(key, pattern, f"expected a regular expression ({error}).")
    return tuple(patterns)


def check_keys(given: Mapping[Any, Any], known: Sequence[str], owner: str, prefix: str = "") -> None:
    for key, value in given.items():
        if key not in known:
            hint = suggest(key, known) or f" Its options are {', '.join(known)}."
            refuse(f"{prefix}{key}", value, f"{owner} has no option {key!r}.{hint}")


def parse(options: Sequence[Option], given: Mapping[Any, Any], owner: str, prefix: str = "") -> dict[str, Any]:
    """Check `given` against `options`, and return every option's value."""
    check_keys(given, [o.name for o in options], owner, prefix)
    values = {}
    for o in options:
        if o.name in given:
            key, value = prefix + o.name, given[o.name]
            values[o.name] = o.parser(key, value) if o.parser else convert(key, value, o.type)
    for o in options:
        if values.setdefault(o.name, o.default) is REQUIRED:
            raise ConfigError(f"{prefix}{o.name} is missing: {owner} needs it. {o.doc}".rstrip(), key=prefix + o.name)
    return values


def parse_record(cls: type[Record], key: str, given: Any, owner: str | None = None) -> Record:
    """Build a dataclass of options from the mapping found under `key`."""
    if not isinstance(given, Mapping):
        refuse(key, given, f"expected a mapping with keys among {', '.join(o.name for o in options_of(cls))}.")
    return cls(**parse(options_of(cls), given, owner or key, f"{key}."))


def changed(options: Sequence[Option], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that are not the defaults, as plain data."""
    return {o.name: plain(values[o.name]) for o in options if key_of(values[o.name]) != key_of(o.default)}


def plain(value: Any) -> Any:
    """Turn records into dicts and tuples into lists. Variables and functions stay as they are."""
    if isinstance(value, (str, int, float)):  # First, since a list may have very many.
        return value
    if isinstance(value, Settings):
        return value.to_config()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, (tuple, list)) else value


def key_of(value: Any) -> Any:
    """Return a hashable stand-in that compares data by value, and variables and functions by identity."""
    if isinstance(value, (str, int, float)):
        return value
    value = plain(value)
    if isinstance(value, dict):
        return frozenset((key, key_of(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(key_of, value))
    by_value = value is None or inspect.ismethod(value)
    return value if by_value else ("object", id(value))


class Settings:
    """Base of the frozen dataclasses whose fields are options."""

    def to_config(self) -> dict[str, Any]:
        return changed(options_of(type(self)), vars(self))
