"""TOML."""

from __future__ import annotations

import re
import sys
from typing import Any

from ipu_optim import passwords
from ipu_optim.config.document import MAX_DEPTH, Place, Table, too_deep

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_PART = r"""(?:[\w-]+|"[^"\n]*"|'[^'\n]*')"""
_DOTTED = rf"{_PART}(?:[ \t]*\.[ \t]*{_PART})*"
_STATEMENT = re.compile(rf"\s*(?:\[+[ \t]*({_DOTTED})[ \t]*\]+\s*(?:#|$)|({_DOTTED})[ \t]*=)")
# The parser takes quadratic time over a dotted key, so a long one is refused before it starts.
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])[ \t]*(?:{_PART}[ \t]*\.[ \t]*){{{MAX_DEPTH}}}", re.MULTILINE)


def parse(text: str, source: str) -> Any:
    if _LONG_KEY.search(text):
        too_deep(Place(source))
    try:
        tree = tomllib.loads(text)
    except RecursionError:
        too_deep(Place(source))
    except ValueError as error:
        problem, _, position = str(error).partition(" (at ")
        lines = text.rstrip("\n").split("\n")
        number = re.match(r"line (\d+)", position)
        line = min(int(number[1]), len(lines)) if number else len(lines)
        found = passwords.hidden(lines[line - 1]).strip()[:60]
        if re.match("Cannot (overwrite|declare)|Duplicate", problem):
            Place(source, line).fail(f"{found!r} sets a key twice. Keep one of them.")
        problem = f"{problem[0].lower()}{problem[1:]}, in {found!r}"
        Place(source, line if position else None).fail(f"this is not valid TOML: {problem}.")
    return _tables(tree, (), _key_lines(text), source) or None


def _key_lines(text: str) -> dict[tuple[str, ...], int]:
    """Find the keys that start a line, since the parser reports no positions."""
    lines: dict[tuple[str, ...], int] = {}
    header: tuple[str, ...] = ()
    for number, line in enumerate(text.split("\n"), 1):
        match = _STATEMENT.match(line)
        if match:
            parts = tuple(part.strip("\"'") for part in re.findall(_PART, match[1] or match[2]))
            header, path = (parts, parts) if match[1] else (header, header + parts)
            lines.setdefault(path, number)
    return lines


def _tables(tree: Any, path: tuple[str, ...], lines: dict[tuple[str, ...], int], source: str) -> Any:
    if len(path) > MAX_DEPTH:
        too_deep(Place(source))
    if isinstance(tree, list):
        return [_tables(item, (*path, ""), lines, source) for item in tree]
    if not isinstance(tree, dict):
        return tree if isinstance(tree, (str, int, float)) else tree.isoformat()  # Dates are text, as in JSON.
    table = Table()
    for key, value in tree.items():
        inner = (*path, key)
        table.add(key, _tables(value, inner, lines, source), Place(source, lines.get(inner, lines.get(path))))
    return table
