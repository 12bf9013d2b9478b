"""The package's exception and warning types."""

from __future__ import annotations

import difflib
import re
from typing import Any, Iterable, Sequence

from ipu_optim import passwords

_LONGEST_WORD, _LONGEST_MESSAGE, _MOST_PROBLEMS = 300, 1500, 12


class ConfigError(ValueError):
    """A bad option. The message names the file (if any), the key, the value and the fix.

    Attributes:
        key: The option that is wrong or missing, with dots between levels. None if the error concerns no one option.
        value: Its value, if it was refused.
        problem: What is wrong with that value, and the fix. None if no value was refused.
        source: The file or flag that the message starts with, or an empty string.
    """

    ag_pass_through = True  # Under tf.function, AutoGraph would raise it again as another type.

    def __init__(
        self, *args: object, key: str | None = None, value: object = None, problem: str | None = None, source: str = ""
    ) -> None:
        super().__init__(*(shortened(each) if isinstance(each, str) else each for each in args))
        self.key, self.value, self.problem, self.source = key, value, problem, source

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the value behind, since a function or a tensor could not be pickled."""
        return type(self), self.args, {**vars(self), "value": None}


class RestoreError(RuntimeError):
    """Saved state does not fit the optimizer, and none of it was loaded. The message says what differs, and the fix."""

    ag_pass_through = True


class BackendError(RuntimeError):
    """The backend that was asked for, or that is installed, cannot be used."""


class WorkerError(RuntimeError):
    """Another worker has died or does not answer. This process cannot go on, and should exit."""


class ConfigWarning(UserWarning):
    """A setting that is honoured only in part, or whose results differ from its source's."""


class IpuWarning(UserWarning):
    """The program runs, but is likely to fail or to train wrongly on an IPU."""


def printable(text: str) -> str:
    """Return a message without passwords, and with escapes for the bytes of a path that are not UTF-8."""
    return passwords.hidden_in_prose(text.encode(errors="backslashreplace").decode())


def shortened(message: str) -> str:
    """Return a message without passwords, and without the middle of whatever a config has made too long in it."""

    def cut(text: str, limit: int) -> str:
        return text if len(text) <= limit else f"{text[: limit // 2 - 2]}...{text[2 - limit // 2 :]}"

    words = re.sub(r"\S+", lambda word: cut(word[0], _LONGEST_WORD), printable(message))
    return cut(words, _LONGEST_MESSAGE)


def does_not_fit(subject: str, problems: Sequence[str], fix: str) -> str:
    more = [f"and {len(problems) - _MOST_PROBLEMS} more"] if len(problems) > _MOST_PROBLEMS else []
    lines = "".join(f"  {problem}\n" for problem in [*problems[:_MOST_PROBLEMS], *more])
    return f"{subject} does not fit:\n{lines}{fix}"


def listed(names: Sequence[str], most: int) -> str:
    """Join names for a message, and count those beyond the first `most`."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def suggest(name: object, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of the `known` names, or an empty string."""
    word, names = str(name)[:_LONGEST_WORD].lower(), [each for each in known if len(each) < _LONGEST_WORD]
    initials = [each for each in names if "_" in each and word == "".join(part[:1] for part in each.split("_"))]
    close = initials or difflib.get_close_matches(word, names, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
