"""Results as a table, as CSV and as a plot, and the machine that they are of."""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import io
import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any, Mapping, Sequence

from ipu_optim import __version__
from ipu_optim.backend import backend
from ipu_optim.benchmarking.results import Benchmark, Result

Columns = Mapping[str, "tuple[str, str]"]
"""For each key of a row, a heading and a format."""

_DEVICES = {"cpu": "the CPU fallback", "ipu_model": "the SDK's emulator", "ipu": "IPUs"}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def machine(packages: Sequence[str] = ()) -> dict[str, Any]:
    import tensorflow as tf

    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        processor = [*re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()), processor][0]
    versions = {"python": platform.python_version(), "ipu-optim": __version__, "tensorflow": tf.__version__}
    for package in ("keras", *packages):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"backend": backend(), "processor": processor, "cores": cores(), "versions": versions}


def where(machine: Mapping[str, Any]) -> str:
    device = _DEVICES[machine["backend"]]
    return f"Backend {machine['backend']}: {device}, on a host with {machine['cores']} cores of {machine['processor']}"


def cells(rows: Sequence[Mapping[str, Any]], columns: Columns) -> list[list[str]]:
    """Return the headings and then each row as text. A column that no row has is left out."""

    def cell(value: Any, form: str) -> str:
        return "" if value is None else ("yes" if value else "no") if isinstance(value, bool) else form.format(value)

    keys = [key for key in columns if any(row.get(key) is not None for row in rows)]
    return [[columns[key][0] for key in keys], *([cell(row.get(key), columns[key][1]) for key in keys] for row in rows)]


def as_csv(benchmark: Benchmark) -> str:
    def cell(value: Any) -> Any:
        """A spreadsheet would take some text for a formula."""
        is_text = isinstance(value, str) and not re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", value)
        return f"'{value}" if is_text and value.startswith(tuple("=+-@\t\r")) else value

    names = list(benchmark.results[0].settings)
    fields = [field.name for field in dataclasses.fields(Result) if field.name not in ("settings", "notes", "samples")]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*(f"settings.{name}" for name in names), *fields, "backend"])
    for result in benchmark.results:
        values = [*result.settings.values(), *(getattr(result, field) for field in fields)]
        writer.writerow(map(cell, [*values, benchmark.machine["backend"]]))
    return text.getvalue()


@dataclasses.dataclass(frozen=True)
class Bar:
    name: str
    value: float
    samples: Sequence[float]


def plot(path: Path, title: str, unit: str, panels: Mapping[str, Sequence[Bar]]) -> bool:
    """Draw each value as a bar, and each of its samples as a dot. Returns False if matplotlib is missing."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return False

    def plain(text: str) -> str:
        return text.replace("$", r"\$")

    heights = [len(bars) + 2 for bars in panels.values()]
    figure = Figure(figsize=(10, 0.27 * sum(heights) + 0.3 * len(panels) + 0.6), constrained_layout=True)
    figure.suptitle(plain(title), fontsize=10)
    all_axes = figure.subplots(len(panels), squeeze=False, gridspec_kw={"height_ratios": heights})[:, 0]
    for axes, (heading, bars) in zip(all_axes, panels.items()):
        axes.barh(range(len(bars)), [bar.value for bar in bars], color="#7fa8d1")
        axes.set_yticks(range(len(bars)))
        axes.set_yticklabels([plain(bar.name) for bar in bars])
        for place, bar in enumerate(bars):
            axes.plot(bar.samples, [place] * len(bar.samples), "k.", markersize=3)
        axes.set_title(plain(heading), loc="left", fontsize=10)
        axes.set_xlabel(unit, labelpad=0)
        axes.invert_yaxis()
    figure.savefig(path, dpi=110)
    return True
