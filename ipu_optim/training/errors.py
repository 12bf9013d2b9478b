"""How a run ends early."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import signal
from typing import Iterator

_UNWRITABLE = (
    *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)),
    "database or disk is full",
)


class TrainingError(RuntimeError):
    """A run cannot start or go on. The message names the cause and the fix."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM has stopped a run, and its state is saved."""

    def __init__(self, message: str, number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.signal = number


def is_unwritable(message: str) -> bool:
    """Whether an error comes of a disk that takes no more. TensorFlow and SQLite tell that only in words."""
    return any(words in message for words in _UNWRITABLE)


def reason(error: Exception) -> str:
    """Return an error's message without the stacks and op names that TensorFlow puts around it."""
    text = str(getattr(error, "message", None) or error)
    if isinstance(error, UnicodeDecodeError):  # TensorFlow's own message had a path that is not UTF-8.
        text = error.object.decode(errors="backslashreplace")
    text = re.sub(r"\AGraph execution error:.*\n\n(?=\S)", "", text, flags=re.DOTALL)
    text = re.sub(r"\A.*Refused, as on an IPU: (.*?)\n\n\(The text around.*", r"\1", text, flags=re.DOTALL)
    return re.sub(r"\{\{.*?\}\}+|(\n\t \[\[|\[Op:).*", "", text, flags=re.DOTALL).strip().rstrip(".")


@contextlib.contextmanager
def without_tensorflows_trace() -> Iterator[None]:
    """A device that refuses a program, or a dataset that fails, is no fault in this code."""
    import tensorflow as tf

    try:
        yield
    except tf.errors.OpError as error:
        raise TrainingError(f"{type(error).__name__}: {reason(error)}.") from error
