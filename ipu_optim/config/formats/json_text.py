"""JSON, with comments and trailing commas."""

from __future__ import annotations

import json
import re
from typing import Any, Iterator

from ipu_optim.config.document import MAX_DEPTH, Place, Table, too_deep
from ipu_optim.schema import brief

_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*(?s:.*?)(\*/|\Z)")
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")
_KEY_OR_NEWLINE = re.compile(rf"{_STRING}(?=(\s*:)?)|\n")


class _Pairs(list):
    """An object's members, repeated keys included."""


def parse(written: str, source: str) -> Any:
    text = _TRAILING_COMMA.sub(_blanked, _COMMENT.sub(_blanked, written))
    if not text.strip():
        return None
    try:
        tree = json.loads(text, object_pairs_hook=_Pairs)
    except json.JSONDecodeError as error:
        found = brief(written.split("\n")[error.lineno - 1].strip())
        problem = re.sub(r"( starting)? at$", "", error.msg[0].lower() + error.msg[1:])
        Place(source, error.lineno).fail(
            f"this is not valid JSON: {problem} at column {error.colno} of {found}. Check commas and quotes."
        )
    except RecursionError:
        too_deep(Place(source))
    except ValueError:
        Place(source).fail("it has a number with too many digits. Shorten it.")
    return _tables(tree, _key_lines(text), Place(source), 0)


def _blanked(match: re.Match[str]) -> str:
    """Keep a string, and a comment that never ends. Turn the rest into spaces, so that lines keep their numbers."""
    unclosed = match[0].startswith("/*") and not match[2]
    return match[0] if match[1] or unclosed else re.sub(r"[^\n]", " ", match[0])


def _key_lines(text: str) -> Iterator[int]:
    line = 1
    for match in _KEY_OR_NEWLINE.finditer(text):
        line += match[0] == "\n"
        if match[1]:
            yield line


def _tables(tree: Any, lines: Iterator[int], place: Place, depth: int) -> Any:
    if depth > MAX_DEPTH:
        too_deep(place)
    if not isinstance(tree, _Pairs):
        return [_tables(item, lines, place, depth + 1) for item in tree] if isinstance(tree, list) else tree
    table = Table()
    for key, value in tree:
        place = Place(place.source, next(lines))
        table.add(key, _tables(value, lines, place, depth + 1), place)
    return table
