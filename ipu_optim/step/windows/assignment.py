"""Which weights share a window.

Weights that are passed in one call, with a gradient or with None, do. So a second model has a window of its own.
A window goes by the weight under which its scalars are stored, and the first window by None.
"""

from __future__ import annotations

from typing import Collection, Optional, Sequence

WindowId = Optional[int]
FIRST: WindowId = None


class Assignment:
    """Weights are numbers here."""

    def __init__(self) -> None:
        self.window_of: dict[int, WindowId] = {}
        self.members: dict[WindowId, list[int]] = {}
        """Those that calls have named for each window. A call that joins two models adds to both of their windows."""

    def place(self, weights: Sequence[int], restored: Collection[int], owners: Collection[int]) -> list[WindowId]:
        """Return the windows that a call with these weights adds to. New weights join the first of them.

        A checkpoint had accumulators for the `restored` weights, and further windows under the `owners`. It does not
        say which weight was in which.
        """
        for owner in owners:
            self._join(owner, owner)
        found = list(dict.fromkeys(self.window_of[weight] for weight in weights if weight in self.window_of))
        if not found:
            is_free = FIRST not in self.members and not restored
            found = [FIRST if is_free or any(weight in restored for weight in weights) else weights[0]]
        for weight in weights:
            self._join(weight, found[0])
        if FIRST in found and not owners:  # With one window, all that was saved is in it.
            for weight in restored:
                self._join(weight, FIRST)
        return found

    def _join(self, weight: int, window: WindowId) -> None:
        if weight not in self.window_of:
            self.window_of[weight] = window
            self.members.setdefault(window, []).append(weight)
