"""Searching users' regular expressions in the names of weights."""

from __future__ import annotations

from typing import Iterable, Sequence

import regex

from ipu_optim import schema

_SECONDS = 1.5
"""An innocent pattern can backtrack for years on a long name. Unlike `re`, `regex` can stop such a search."""


def matches(name: str, patterns: Iterable[str], key: str = "pattern") -> bool:
    """Whether any pattern is found in a name, with or without `:0` at its end. `key` is their option."""
    return any(_is_found(pattern, text, key) for pattern in patterns for text in (name, f"{name}:0"))


def matching(names: Sequence[str], pattern: str, key: str) -> list[str]:
    return [name for name in names if matches(name, [pattern], key)]


def _is_found(pattern: str, text: str, key: str) -> bool:
    try:
        return bool(regex.search(pattern, text, timeout=_SECONDS))
    except TimeoutError:
        problem = (
            f"searching it in {text} does not end. Repeat nothing that is repeated already, as (a+)+ does. "
            "A pattern is found anywhere in a name, so its last part is often enough."
        )
    schema.refuse(key, pattern, problem)
