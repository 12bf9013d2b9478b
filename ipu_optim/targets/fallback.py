"""The CPU fallback."""

from __future__ import annotations

from typing import Any

from ipu_optim import _compat
from ipu_optim.cpu import hooks
from ipu_optim.targets.base import HIDDEN_OVERFLOW, Accumulation, Replicated, traces_float16, under_an_ipu_strategy


class Fallback(Replicated):
    """It skips by a branch, which is faster on a CPU. Tests set `skips_by_selection` to run the IPU's way too."""

    def accumulation(self, callers: _compat.Callers) -> Accumulation | None:
        found = hooks.current_accumulation()
        if not found:
            return None
        configuration = hooks.configuration()
        smallest = hooks.remote_memory().smallest_sharded(
            configuration.ipus[0] if configuration else None, found.highest_ipu
        )
        sharded_from = smallest if found.shards_state and hooks.checks_compiling() else None
        return Accumulation(found.count, found.method.name, serial=found.serial, sharded_from=sharded_from)

    def tell(self, message: str, value: Any) -> Any:
        return hooks.warn_on_host(message, value)

    def require_visible_overflow(self) -> None:
        if traces_float16():
            hooks.require_visible_overflow(HIDDEN_OVERFLOW("this IPU saturates float16 or stops at it"))

    def rounds_stochastically(self) -> bool:
        on_the_device = hooks.is_tracing() or under_an_ipu_strategy()
        return on_the_device and hooks.rounds_updates()
