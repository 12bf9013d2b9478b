"""The signals that stop a run or end a process."""

from __future__ import annotations

import signal
import threading
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def fate(code: int) -> str:
    """Say how a process with this exit code has ended."""
    return f"exited with status {code}" if code >= 0 else f"was ended by a signal ({signal.strsignal(-code)})"


class StopRequest:
    """Inside a `with` block, notes SIGINT or SIGTERM in `signal`. A second Ctrl-C interrupts as usual."""

    def __init__(self) -> None:
        self.signal = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> StopRequest:
        if threading.current_thread() is threading.main_thread():  # No other thread may set handlers.
            self._previous = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: object) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
