"""Keeping secrets out of what is printed or stored: the password in a URL, and the value of a key such as `api_key`.

Text leaves through `errors.printable` and `schema.brief`, and a config through `hidden`. A URL that is being complained
about may be malformed, so this parses none, and hides too much where in doubt.
"""

from __future__ import annotations

import re
from typing import Any, Mapping

MASK = "***"

# A bare `token` is a secret, but `pad_token` is a part of a vocabulary.
_NAME = (
    r"passw(?:or)?d|passphrase|secret|credentials?|(?:api|access|secret|private)[_-]?key"
    r"|(?:api|access|auth|bearer|refresh|session|hf|hub)[_-]?token|(?<![\w-])token"
)
_KEY = re.compile(rf"(?:{_NAME})\Z", re.IGNORECASE)
_USER = re.compile(r"(?::/{1,2}|\w//)[^:/\[]*:")
_ASSIGNMENT = re.compile(
    rf"""(?:{_NAME}|pwd)["']? ?(?:=|%3D|: |:(?=["']))|[?&;]\w{{0,30}}(?:token|pass)=""", re.IGNORECASE
)


def spans(text: str) -> list[tuple[int, int]]:
    """Return where passwords may lie: from after a user's name to the last `@`, and from `password=` to the end."""
    user, assignment = _USER.search(text), _ASSIGNMENT.search(text)
    found = [(user.end(), text.rfind("@"))] if user else []
    found += [(assignment.end(), len(text))] if assignment else []
    found = sorted((start, end) for start, end in found if start < end)
    overlap = len(found) == 2 and found[1][0] <= found[0][1]
    return [(found[0][0], len(text))] if overlap else found


def hidden(value: Any, key: object = "") -> Any:
    """Return a copy of a config, or of the value of `key`, without secrets. Shorten a text only after this."""
    if isinstance(value, Mapping):
        return {hidden(inner): hidden(item, key if is_secret(key) else inner) for inner, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(hidden(item, key) for item in value)
    if is_secret(key) and isinstance(value, (str, int, float)) and not isinstance(value, bool):
        return MASK
    for start, end in reversed(spans(value)) if isinstance(value, str) else ():
        value = value[:start] + MASK + value[end:]
    return value


def hidden_in_prose(text: str) -> str:
    """Return a message or a traceback without passwords. In those, a URL ends where its word does."""

    def word(match: re.Match[str]) -> str:
        bare = match[0].rstrip("'\".,:)]}")
        return str(hidden(bare)) + match[0][len(bare) :]

    return re.sub(r"\S+", word, text)


def is_masked(value: Any, key: object) -> bool:
    """Whether a value has the mask in the place of its secret."""
    return isinstance(value, str) and MASK in value and hidden(value.replace(MASK, "x"), key) == value


def is_secret(key: object) -> bool:
    return bool(_KEY.search(str(key)))
