"""Running a user's program on the fallback, up to the point at which a tool has seen what it came for."""

from __future__ import annotations

from typing import Any, Callable

from ipu_optim.backend import choice, install
from ipu_optim.cpu import hooks
from ipu_optim.errors import BackendError
from ipu_optim.sparing import files_spared


class Stop(BaseException):
    """A watcher raises this to end the program. No `except Exception` there may hold it up."""


def run_until_stopped(
    program: Callable[[], Any], watcher: hooks.Watcher, is_done: Callable[[], bool], tool: str
) -> None:
    """An error is the program's own only until `is_done`. After that it comes of how a run was ended."""
    if choice().is_sdk:
        raise BackendError(f"{tool} works on the CPU fallback. Set IPU_OPTIM_BACKEND=cpu, or use ipu-optim {tool}.")
    install()
    try:
        with files_spared(), hooks.watched_by(watcher):
            program()
    except Stop:
        pass
    except SystemExit as stop:
        if stop.code and not is_done():
            raise
    except Exception:
        if not is_done():
            raise
