"""Searching a config's options with Optuna. `study.py` runs the search."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping, NamedTuple


class Best(NamedTuple):
    """The best trial of a study."""

    score: float
    values: Mapping[str, Any]
    """What it took from the search space."""
    config: Mapping[str, Any]
    run_dir: Path
    """Its checkpoints and logs, on the machine that ran it."""
