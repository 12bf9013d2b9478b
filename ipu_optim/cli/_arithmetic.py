"""The table that ends `ipu-optim run --lost-values`."""

from __future__ import annotations

from typing import Any, Mapping

from rich.console import Console

from ipu_optim.cli import _display

_ROWS = 5
"""Of each kind: the ops with most overflows, and those with most zeros."""


def show(counts: Mapping[Any, Any]) -> None:
    """Print to standard error, so that the program's own output stays as it is."""
    if not counts:
        return
    out = Console(width=_display.console().width, markup=False, highlight=False, emoji=False, stderr=True)
    worst: set[Any] = set()
    for column in (0, 1):
        ranked = sorted(((values[column], site) for site, values in counts.items() if values[column]), reverse=True)
        worst.update(site for _, site in ranked[:_ROWS])
    if not worst:
        _display.heading(out, "No float16 result saturated, or was flushed to zero.")
        return
    _display.heading(out, "float16 results that were lost", "saturated (NaN under nanoo), or flushed to zero")
    rows = [["where", "op", "saturated", "flushed"]]
    for site in sorted(worst, key=lambda site: (len(site.place.split(",")[0]), site)):  # Stage 2 before stage 10.
        saturated, flushed, total = counts[site]
        rows.append([site.place or "-", f"{site.name} ({site.op})", _share(saturated, total), _share(flushed, total)])
    _display.columns(out, rows, ["", "", "", ""])


def _share(count: int, total: int) -> str:
    return f"{count:,} ({100 * count / total:.3g}%)" if count else "0"
