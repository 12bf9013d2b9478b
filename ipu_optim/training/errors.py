"""How a run ends early."""

from __future__ import annotations

import signal


class TrainingError(RuntimeError):
    """A run cannot start or go on. The message names the cause and the fix."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM has stopped a run, and its state is saved."""

    def __init__(self, message: str, number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.signal = number
