"""Results as JSON, as Markdown and as a plot. Each names the backend and the hardware."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any, Mapping, Sequence

import ipu_optim
from benchmarks.timing import Table

_COLUMNS = {
    "name": ("", "{}"),
    "median_ms": ("median ms", "{:,.2f}"),
    "spread": ("spread", "{:.0%}"),
    "ratio": ("time ratio", "{:.3f}"),
    "examples_per_s": ("examples/s", "{:,.0f}"),
    "compile_s": ("compile s", "{:.2f}"),
    "difference": ("weights differ by", "{:.0e}"),
    "micro_batch_ops": ("ops per micro-batch", "{}"),
    "trace_s": ("trace s", "{:.2f}"),
    "graph_nodes": ("graph nodes", "{:,}"),
    "peak_mb": ("peak MB", "{:,.0f}"),
    "held_per_parameter": ("held on chip, bytes per parameter", "{:g}"),
    "state_per_parameter": ("state, bytes per parameter", "{:g}"),
    "scalar_state": ("other state, bytes", "{}"),
    "collectives": ("collectives", "{}"),
    "exchanged": ("bytes exchanged", "{:,}"),
    "exchanged_per_parameter": ("per parameter", "{:.2f}"),
}
_LEGEND = (
    "Times are per update. The spread is the interquartile range over the median. The ratio is to the first row's "
    "time, so above 1 is slower. Compile time is that of building and of the first run, less one steady run."
)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def machine(smoke: bool) -> dict[str, Any]:
    import tensorflow as tf

    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        processor = [*re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()), processor][0]
    versions = {"python": platform.python_version(), "ipu-optim": ipu_optim.__version__, "tensorflow": tf.__version__}
    for package in "keras", "jax", "optax", "torch":
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "backend": ipu_optim.backend(),
        "processor": processor,
        "cores": cores(),
        "versions": versions,
        "smoke": smoke,
    }


def _where(machine: Mapping[str, Any]) -> str:
    where = f"Backend {machine['backend']}, host {machine['processor']}, {machine['cores']} cores"
    return f"{where} (a smoke run: the times mean nothing)" if machine["smoke"] else where


def heading(machine: Mapping[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"# Benchmarks\n\n{_where(machine)}; {versions}.\n\n{_LEGEND}\n"


def markdown(table: Table) -> str:
    keys = [key for key in _COLUMNS if any(row.get(key) is not None for row in table.rows)]
    lines = [[_COLUMNS[key][0] for key in keys], ["---" if key == "name" else "--:" for key in keys]]
    lines += [["" if row.get(k) is None else _COLUMNS[k][1].format(row[k]) for k in keys] for row in table.rows]
    widths = [max(map(len, column)) for column in zip(*lines)]
    grid = "\n".join(f"| {' | '.join(cell.ljust(width) for cell, width in zip(line, widths))} |" for line in lines)
    return "\n\n".join([f"## {table.title}", *([grid] if keys else []), *table.notes]) + "\n"


def write(folder: Path, machine: Mapping[str, Any], tables: Sequence[Table]) -> None:
    (folder / "results.json").write_text(json.dumps({**machine, "tables": [t._asdict() for t in tables]}, indent=1))
    (folder / "results.md").write_text("\n".join([heading(machine), *map(markdown, tables)]))


def plot(path: Path, machine: Mapping[str, Any], tables: Sequence[Table]) -> str | None:
    """Draw each median as a bar, and each round as a dot. Return why not, if there is no plot."""
    path.unlink(missing_ok=True)  # An earlier run's must not stand beside these results.
    timed = [table for table in tables if table.rows and "median_ms" in table.rows[0]]
    if not timed:
        return None
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return f"The results are in {path.parent}. Install matplotlib for a plot."
    heights = [len(table.rows) + 2 for table in timed]
    figure = Figure(figsize=(10, 0.27 * sum(heights) + 0.3 * len(timed) + 0.6), constrained_layout=True)
    figure.suptitle(_where(machine), fontsize=10)
    panels = figure.subplots(len(timed), squeeze=False, gridspec_kw={"height_ratios": heights})[:, 0]
    for axes, table in zip(panels, timed):
        axes.barh([row["name"] for row in table.rows], [row["median_ms"] for row in table.rows], color="#7fa8d1")
        for place, row in enumerate(table.rows):
            axes.plot(row["samples_ms"], [place] * len(row["samples_ms"]), "k.", markersize=3)
        axes.set_title(table.title, loc="left", fontsize=10)
        axes.set_xlabel("ms", labelpad=0)
        axes.invert_yaxis()
    figure.savefig(path, dpi=110)
    return None
