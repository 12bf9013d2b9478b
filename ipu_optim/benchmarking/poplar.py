"""What Graphcore's SDK can tell of a compiled program, and how it is asked. This follows its published source."""

from __future__ import annotations

import json
import os
import re
import statistics
from pathlib import Path
from typing import Any

from ipu_optim.backend import api, backend
from ipu_optim.errors import BackendError, ConfigError

_FLAGS, _OPTIONS = "TF_POPLAR_FLAGS", "POPLAR_ENGINE_OPTIONS"
_OUT_OF_MEMORY = re.compile(r"graph_memory_allocation_error|Out of memory on tile")


def flags_with(**flags: object) -> dict[str, str]:
    """Return the SDK's variable with more flags. Those that the user has set stay. TensorFlow reads it only once."""
    given = os.environ.get(_FLAGS, "")
    added = [f'--{name}="{value}"' for name, value in flags.items() if f"--{name}" not in given]
    return {_FLAGS: " ".join([given, *added]).strip()}


def require_compiler() -> None:
    if backend() == "cpu":
        raise BackendError(
            "--compile-only needs Graphcore's SDK, and this is the CPU fallback. ipu-optim plan estimates the memory."
        )
    if backend() == "ipu_model":
        raise BackendError(f"--compile-only compiles for real IPUs. Remove --use_ipu_model from {_FLAGS}.")


def compile_only(config: Any, version: str | None) -> None:
    """Change an `IPUConfig` so that it attaches to no IPU. Programs are then compiled, cached, and return zeros."""
    connection = config.device_connection
    connection.type = api().config.DeviceConnectionType.PRE_COMPILE
    connection.version = version or connection.version or "ipu2"
    connection.enable_remote_buffers = True  # An attached device has them. Without, all state would count as on chip.


def is_out_of_memory(message: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(message))


def cycles_per_run(output: str, runs: int) -> float | None:
    """Read the counts that the SDK has logged for the last `runs`. Earlier ones may be of other programs."""
    counts = re.findall(r"Cycle count: (\d+)", output)[-runs:]
    return float(statistics.median(map(int, counts))) if counts else None


class Cache:
    """One variant's executables, and the memory that the newest takes.

    The folder of the reports is a part of an executable's key, so it is the same in each run of a variant.
    """

    def __init__(self, folder: Path) -> None:
        self._executables, self._reports, self._memory = folder / "executables", folder / "reports", folder / "memory"

    def environment(self) -> dict[str, str]:
        """Ask for the graph profile only. The execution profile would add code to the program that is timed."""
        try:
            options = {**json.loads(os.environ.get(_OPTIONS) or "{}")}
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{_OPTIONS} is not a JSON object: {error}. Correct it, or unset it.") from None
        options.setdefault("debug.allowOutOfMemory", "false")  # Or a program that does not fit would be cached.
        options.update({"autoReport.outputGraphProfile": "true", "autoReport.directory": str(self._reports)})
        for folder in self._executables, self._reports:
            folder.mkdir(parents=True, exist_ok=True)
        return {
            **flags_with(executable_cache_path=self._executables, log_cycle_count=0),
            _OPTIONS: json.dumps(options),
            "TF_CPP_MIN_LOG_LEVEL": "0",  # Cycles are logged as INFO.
        }

    def profiles(self) -> set[Path]:
        return set(self._reports.glob("*/profile.pop"))

    def tile_bytes(self, new_profiles: set[Path], started: float) -> int | None:
        """Return the bytes on the fullest tile. A program that was found in the cache has written no profile."""
        if new_profiles:
            for older in (path for path in self._executables.iterdir() if path.stat().st_mtime < started):
                older.unlink()  # So whatever is found there later is the program that the note is of.
            self._memory.unlink(missing_ok=True)
            import pva

            reports = [pva.openReport(str(path)) for path in new_profiles]
            tiles = [tile for report in reports for tile in report.compilation.tiles]
            self._memory.write_text(str(max(tile.memory.total.includingGaps for tile in tiles)))
        is_our_cache = str(self._executables) in os.environ.get(_FLAGS, "")
        return int(self._memory.read_text()) if self._memory.exists() and (new_profiles or is_our_cache) else None
