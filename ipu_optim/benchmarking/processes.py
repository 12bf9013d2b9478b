"""Calling a function in a process of its own, which may hang, crash or run out of memory."""

from __future__ import annotations

import contextlib
import importlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Mapping, NamedTuple, NoReturn

_RESULT = "IPU_OPTIM_RESULT_FILE"


class Outcome(NamedTuple):
    result: Any
    failure: str | None
    """Why there is no result."""
    output: str
    """All that the process has printed."""


def call(
    function: str, arguments: Mapping[str, Any], timeout: float | None = None, environment: Mapping[str, str] = {}
) -> Outcome:
    """Call `module:function`, whose arguments and result suit JSON. Whatever processes it starts end with it."""
    with tempfile.TemporaryDirectory(prefix="ipu-optim-") as folder:
        result, log = Path(folder, "result.json"), Path(folder, "output")
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-u", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env={**os.environ, **environment, _RESULT: str(result), "TMPDIR": folder},
                start_new_session=True,
            )
        try:
            process.communicate(json.dumps([function, arguments, timeout]).encode(), timeout)
            is_late = False
        except subprocess.TimeoutExpired:
            is_late = True
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        text = log.read_text(errors="replace")
        if result.exists():
            return Outcome(json.loads(result.read_text()), None, text)
    return Outcome(None, f"It passed the time limit of {timeout:g} s." if is_late else _cause(process, text), text)


def _cause(process: subprocess.Popen[bytes], output: str) -> str:
    if process.returncode == -signal.SIGKILL:
        return "It was killed, as happens when the host runs out of memory."
    last = ["", *filter(None, map(str.strip, output.splitlines()))][-1]
    end = signal.strsignal(-process.returncode) if process.returncode < 0 else f"Exit status {process.returncode}"
    return f"{end}: {last}" if last else f"{end}."


def finish(result: Any) -> NoReturn:
    """Give the caller this result at once. No `finally` runs, and no thread is waited for."""
    path = Path(os.environ[_RESULT])
    path.with_suffix(".partial").write_text(json.dumps(result))
    path.with_suffix(".partial").replace(path)
    os._exit(0)


if __name__ == "__main__":
    name, keywords, seconds = json.load(sys.stdin)
    signal.alarm(math.ceil(seconds + 10) if seconds else 0)  # In case the caller is killed first.
    module, _, attribute = name.partition(":")
    finish(getattr(importlib.import_module(module), attribute)(**keywords))
