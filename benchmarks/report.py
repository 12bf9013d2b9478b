"""Results as JSON, as Markdown and as a plot. Each names the backend and the hardware."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Mapping, Sequence

from benchmarks.timing import Table
from ipu_optim.benchmarking import reporting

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


def machine(smoke: bool) -> dict[str, Any]:
    return {**reporting.machine(["jax", "optax", "torch"]), "smoke": smoke}


def _where(machine: Mapping[str, Any]) -> str:
    return reporting.where(machine) + " (a smoke run: the times mean nothing)" * machine["smoke"]


def heading(machine: Mapping[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"# Benchmarks\n\n{_where(machine)}; {versions}.\n\n{_LEGEND}\n"


def markdown(table: Table) -> str:
    keys, *rows = reporting.cells(table.rows, _COLUMNS)
    lines = [keys, ["--:" if heading else "---" for heading in keys], *rows]
    widths = [max(map(len, column)) for column in zip(*lines)]
    grid = "\n".join(f"| {' | '.join(cell.ljust(width) for cell, width in zip(line, widths))} |" for line in lines)
    return "\n\n".join([f"## {table.title}", *([grid] if keys else []), *table.notes]) + "\n"


def write(folder: Path, machine: Mapping[str, Any], tables: Sequence[Table]) -> None:
    (folder / "results.json").write_text(json.dumps({**machine, "tables": [t._asdict() for t in tables]}, indent=1))
    (folder / "results.md").write_text("\n".join([heading(machine), *map(markdown, tables)]))


def plot(path: Path, machine: Mapping[str, Any], tables: Sequence[Table]) -> str | None:
    """Return why there is no plot, if there are times to draw."""
    path.unlink(missing_ok=True)  # An earlier run's must not stand beside these results.
    panels = {
        table.title: [reporting.Bar(row["name"], row["median_ms"], row["samples_ms"]) for row in table.rows]
        for table in tables
        if table.rows and "median_ms" in table.rows[0]
    }
    if panels and not reporting.plot(path, _where(machine), "ms", panels):
        return f"The results are in {path.parent}. Install matplotlib for a plot."
    return None
