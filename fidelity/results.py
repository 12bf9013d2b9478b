"""Results, as lines of JSON that are added as they come."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

PASSED, FAILED, SKIPPED, ENDED = "passed", "failed", "skipped", "ended"


class Result(NamedTuple):
    file: str
    case: str
    """A test's name. It is empty for a program, and for the line that says how a file of tests ended."""
    outcome: str
    reason: str = ""

    def add_to(self, path: Path) -> None:
        with path.open("a") as lines:
            print(json.dumps(self._asdict()), file=lines)


def read(path: Path) -> dict[tuple[str, str], Result]:
    """Return the latest result of each file and case."""
    results = [Result(**json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []
    return {(result.file, result.case): result for result in results}
