"""The CPU fallback."""

from __future__ import annotations

from typing import Any

from ipu_optim import _compat
from ipu_optim.cpu._engine import accumulation, host, markers
from ipu_optim.targets.base import HIDDEN_OVERFLOW, Accumulation, Replicated


class Fallback(Replicated):
    """It skips by a branch, which is faster on a CPU. Tests set `skips_by_selection` to run the IPU's way too."""

    def accumulation(self, callers: _compat.Callers) -> Accumulation | None:
        found = accumulation.current()
        return Accumulation(found[0], found[1].name) if found else None

    def tell(self, message: str, value: Any) -> Any:
        return host.warn(message, value)

    def require_visible_overflow(self) -> None:
        markers.declare(warn_if_overflow_is_hidden=HIDDEN_OVERFLOW("this IPU saturates float16 or stops at it"))
