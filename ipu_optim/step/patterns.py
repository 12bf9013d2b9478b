"""Searching users' regular expressions in the names of weights.

Some innocent patterns, such as `(\\w+/?)+bias`, take years on a long name, and Python cannot stop a search from
another thread. So a pattern that could backtrack that far is searched in a process of its own, with a time limit.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
import warnings
from typing import Iterable, Sequence

from ipu_optim import schema
from ipu_optim.errors import ConfigWarning

_SECONDS = 1.5
_REPEATED_GROUP, _REPETITION = re.compile(r"\)[*+{]"), re.compile(r"[*+?{]")
_MOST_REPETITIONS = 4
_SEARCH = (
    "import json, re, sys; p, names = json.load(sys.stdin); print(json.dumps([bool(re.search(p, n)) for n in names]))"
)

_results: dict[tuple[str, str], bool] = {}


def matches(name: str, patterns: Iterable[str], key: str = "pattern") -> bool:
    """Whether any of the patterns is found in a name. `key` is the option that they are from."""
    return any(matching([name], pattern, key) for pattern in patterns)


def matching(names: Sequence[str], pattern: str, key: str) -> list[str]:
    """Return the names in which a pattern is found, with or without `:0` at their end."""
    texts = [text for name in names for text in (name, f"{name}:0")]
    if not _REPEATED_GROUP.search(pattern) and len(_REPETITION.findall(pattern)) <= _MOST_REPETITIONS:
        found = [bool(re.search(pattern, text)) for text in texts]
    else:
        _search_apart(pattern, [text for text in texts if (pattern, text) not in _results], key)
        found = [_results[pattern, text] for text in texts]
    return [name for name, bare, whole in zip(names, found[::2], found[1::2]) if bare or whole]


def warn_of_unmatched(key: str, patterns: Iterable[str], names: Sequence[str]) -> None:
    for pattern in patterns:
        if not matching(names, pattern, key):
            message = f"{key}: {pattern!r} matches none of the weights, such as {', '.join(names[:5])}."
            warnings.warn(message, ConfigWarning, stacklevel=2)


def _search_apart(pattern: str, texts: Sequence[str], key: str) -> None:
    if not texts:
        return
    command, question = [sys.executable, "-I", "-S", "-c", _SEARCH], json.dumps([pattern, texts]).encode()
    try:
        answer = subprocess.run(command, input=question, capture_output=True, timeout=_SECONDS, check=True).stdout
    except subprocess.TimeoutExpired:
        answer = None
    if answer is None:
        problem = (
            f"searching it in names such as {max(texts, key=len)} does not end. Repeat nothing that is repeated "
            "already, as (a+)+ does. A pattern is found anywhere in a name, so its last part is often enough."
        )
        schema.refuse(key, pattern, problem)
    _results.update(zip(((pattern, text) for text in texts), json.loads(answer)))
