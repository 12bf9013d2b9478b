"""How a run ends early."""

from __future__ import annotations

import re
import signal


class TrainingError(RuntimeError):
    """A run cannot start or go on. The message names the cause and the fix."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM has stopped a run, and its state is saved."""

    def __init__(self, message: str, number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.signal = number


def reason(error: Exception) -> str:
    """Return an error's message without the stacks and op names that TensorFlow puts around it."""
    text = str(getattr(error, "message", None) or error)
    text = re.sub(r"\AGraph execution error:.*\n\n(?=\S)", "", text, flags=re.DOTALL)
    return re.sub(r"\{\{.*?\}\}+|(\n\t \[\[|\[Op:).*", "", text, flags=re.DOTALL).strip().rstrip(".")
