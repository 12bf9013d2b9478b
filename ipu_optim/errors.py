"""The package's exception and warning types."""

from __future__ import annotations

import difflib
from typing import Iterable


class ConfigError(ValueError):
    """A bad option. The message names the file (if any), the key, the value and the fix."""

    ag_pass_through = True  # Under tf.function, AutoGraph would raise it again as another type.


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
