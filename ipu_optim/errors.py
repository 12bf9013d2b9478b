"""The package's exception and warning types."""

from __future__ import annotations

import difflib
from typing import Any, Iterable

from ipu_optim import passwords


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
        super().__init__(*(passwords.hidden_in_prose(each) if isinstance(each, str) else each for each in args))
        self.key, self.value, self.problem, self.source = key, value, problem, source

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the value behind, since a function or a tensor could not be pickled."""
        return type(self), self.args, {**vars(self), "value": None}


class BackendError(RuntimeError):
    """The backend that was asked for, or that is installed, cannot be used."""


class WorkerError(RuntimeError):
    """Another worker has died or does not answer. This process cannot go on, and should exit."""


class ConfigWarning(UserWarning):
    """A setting that is honoured only in part, or whose results differ from its source's."""


class IpuWarning(UserWarning):
    """The program runs, but is likely to fail or to train wrongly on an IPU."""


def suggest(name: object, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of the `known` names, or an empty string."""
    word, names = str(name).lower(), list(known)
    initials = [each for each in names if "_" in each and word == "".join(part[:1] for part in each.split("_"))]
    close = initials or difflib.get_close_matches(word, names, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
