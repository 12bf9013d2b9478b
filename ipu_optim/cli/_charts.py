"""The rate's curve, in the terminal and as an image."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Callable

import click

if TYPE_CHECKING:
    from ipu_optim.config.explanation import Curve

RateAt = Callable[[int], float]

_HEIGHT = 8


def as_text(curve: Curve, rate_at: RateAt, width: int, unicode: bool) -> list[tuple[str, str]]:
    """Return the lines of an area chart, each as its label and its bars."""
    blocks, axis, corner, rule = (" ▁▂▃▄▅▆▇█", "│", "└", "─") if unicode else (" .:#", "|", "+", "-")
    steps = curve.sample(width)
    if curve.warmup_end:  # A short warm-up would fall between two columns, and the peak with it.
        steps[min(range(1, width), key=lambda i: abs(steps[i] - (curve.warmup_end or 0)))] = curve.warmup_end
    rates = [rate_at(step) for step in steps]
    top, bottom = max(rates), rates[-1] / 2 if curve.logarithmic else 0.0
    if curve.logarithmic:
        shares = [math.log(max(rate, bottom) / bottom) / math.log(top / bottom) for rate in rates]
    else:
        shares = [rate / top if top else 0.0 for rate in rates]
    levels = len(blocks) - 1
    heights = [max(round(share * _HEIGHT * levels), share > 0) for share in shares]
    middle = math.sqrt(top * bottom) if curve.logarithmic else top / 2
    labels = {_HEIGHT - 1: f"{top:.3g}", _HEIGHT // 2 - 1: f"{middle:.3g}"}
    lines = []
    for row in reversed(range(_HEIGHT)):
        bars = "".join(blocks[min(max(height - row * levels, 0), levels)] for height in heights)
        lines.append((f"{labels.get(row, ''):>10} {axis}", bars.rstrip()))
    left, right = f"{curve.first:,}", f"{curve.last:,}"
    lines.append((f"{bottom:>10.3g} {corner}{rule * width}", ""))
    lines.append((f"{'step':>10}  {left}{right:>{max(width - len(left), len(right) + 1)}}", ""))
    return lines


def new_figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise click.ClickException("--plot needs matplotlib. Install it, or this package's plot extra.") from error
    return Figure(figsize=(width, height), dpi=150, constrained_layout=True)


def save_image(curve: Curve, rate_at: RateAt, title: str, path: str) -> None:
    figure = new_figure(8, 4.2)
    from matplotlib.ticker import FuncFormatter, MaxNLocator

    axes = figure.subplots()
    steps = sorted({*curve.sample(2000), *curve.landmarks()})
    rates = [rate_at(step) for step in steps]
    axes.plot(steps, rates, linewidth=1.8, clip_on=curve.logarithmic, zorder=3)
    if curve.warmup_end:
        label = f"warm-up, {curve.warmup_end:,} steps"
        axes.axvspan(curve.first, curve.warmup_end, color="tab:orange", alpha=0.15, linewidth=0, label=label)
        axes.legend(frameon=False, loc="best")
    if curve.logarithmic:
        axes.set(yscale="log", ylim=(rates[-1] / 2, max(rates) * 2))
    else:
        axes.set_ylim(0, max(rates) * 1.08 or 1)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda rate, _: f"{rate:g}"))
    axes.set(xlabel="step (applied updates)", ylabel="learning rate", xlim=(curve.first, curve.last))
    axes.set_title(title.replace("$", r"\$"), loc="left", wrap=True)
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: f"{step:,.0f}"))
    axes.grid(alpha=0.25)
    for side in ("top", "right"):
        axes.spines[side].set_visible(False)
    figure.savefig(path)
