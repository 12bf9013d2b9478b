"""Keeping the passwords in URLs out of messages, printed configs and logs.

A URL that is being complained about may be malformed, so this parses none, and hides too much where in doubt.
"""

from __future__ import annotations

import re
from typing import Any, Mapping

MASK = "***"

_USER = re.compile(r"(?::/{1,2}|\w//)[^:/\[]*:")
_PARAMETER = re.compile(r"(?:passw(?:or)?d|pwd) ?(?:=|%3D)|[?&;]\w{0,30}(?:secret|token|pass)=", re.IGNORECASE)


def spans(text: str) -> list[tuple[int, int]]:
    """Return where passwords may lie: from after a user's name to the last `@`, and from `password=` to the end."""
    user, parameter = _USER.search(text), _PARAMETER.search(text)
    found = [(user.end(), text.rfind("@"))] if user else []
    found += [(parameter.end(), len(text))] if parameter else []
    found = sorted((start, end) for start, end in found if start < end)
    overlap = len(found) == 2 and found[1][0] <= found[0][1]
    return [(found[0][0], len(text))] if overlap else found


def hidden(text: str, *, start: int = 0) -> str:
    """Return one value or line, from `start` on, without its passwords. Shorten a text only after this."""
    shown = ""
    for first, end in spans(text):
        if end > start:
            shown, start = shown + text[start:first] + MASK, end
    return shown + text[start:]


def hidden_in_prose(text: str) -> str:
    """Return a message or a traceback without passwords. In those, a URL ends where its word does."""

    def word(match: re.Match[str]) -> str:
        bare = match[0].rstrip("'\".,:)]}")
        return hidden(bare) + match[0][len(bare) :]

    return re.sub(r"\S+", word, text)


def hidden_in_data(value: Any) -> Any:
    """Return a copy of a config without passwords."""
    if isinstance(value, Mapping):
        return {hidden_in_data(key): hidden_in_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return [hidden_in_data(item) for item in value]
    return hidden(value) if isinstance(value, str) else value
