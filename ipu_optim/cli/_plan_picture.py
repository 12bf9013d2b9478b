"""A plan as a picture: each stage's work, each IPU's memory, and one window of the schedule."""

from __future__ import annotations

from typing import Any, Sequence

from ipu_optim.cli import _plan_text
from ipu_optim.planning import timeline
from ipu_optim.planning.results import Plan
from ipu_optim.planning.units import short

_FORWARD, _BACKWARD = "#4c8fcb", "#f0a04b"
_MOST_MICRO_BATCHES = 32


def draw(plan: Plan, figure: Any) -> Any:
    axes = figure.subplot_mosaic([["work", "memory"], ["schedule", "schedule"]])
    figure.suptitle(_plan_text.title(plan), x=0.01, ha="left", fontweight="bold")
    work = {
        "forward": ([stage.forward_flops for stage in plan.stages], _FORWARD),
        "backward": ([stage.backward_flops for stage in plan.stages], _BACKWARD),
    }
    _stacked(axes["work"], [f"stage {number}" for number in range(len(plan.stages))], work, "FLOP")
    axes["work"].set_title(f"Work per micro-batch: balance {plan.balance:.0%}", loc="left")
    _memory(axes["memory"], plan)
    _schedule(axes["schedule"], plan)
    for each in axes.values():
        each.spines[["top", "right"]].set_visible(False)
    return figure


def _stacked(axes: Any, labels: Sequence[str], series: dict[str, tuple[list[int], str]], unit: str) -> None:
    starts = [0] * len(labels)
    for name, (values, colour) in series.items():
        if any(values):
            axes.barh(labels, values, left=starts, color=colour, label=name, height=0.6)
        starts = [start + value for start, value in zip(starts, values)]
    axes.invert_yaxis()
    axes.locator_params(axis="x", nbins=4)
    axes.xaxis.set_major_formatter(lambda value, _: short(max(value, 0), unit))
    if any(starts):
        axes.legend(frameon=False, ncol=2, loc="upper center", bbox_to_anchor=(0.5, -0.12))


def _memory(axes: Any, plan: Plan) -> None:
    def kept(kind: str, field: str) -> list[int]:
        return [getattr(ipu, field) if kind in plan.on_chip else 0 for ipu in plan.ipus]

    series = {
        "weights": (kept("weights", "weight_bytes"), "#3f7f6b"),
        "accumulators": (kept("accumulators", "accumulator_bytes"), "#7fbfa5"),
        "optimizer state": (kept("state", "state_bytes"), "#8b7bb8"),
        "stash, before fusion": ([_plan_text.stash_of(plan, ipu) for ipu in plan.ipus], "#c9c9c9"),
    }
    _stacked(axes, [f"IPU {ipu.ipu}" for ipu in plan.ipus], series, "B")
    if max(map(sum, zip(*(values for values, _ in series.values())))) > plan.ipu_memory / 4:
        axes.axvline(plan.ipu_memory, color="#c0392b", linestyle="--")
    axes.set_title(f"On chip, of {short(plan.ipu_memory, 'B')}, without code and temporaries", loc="left")


def _schedule(axes: Any, plan: Plan) -> None:
    count = min(plan.count or _MOST_MICRO_BATCHES, _MOST_MICRO_BATCHES)
    slots, rows = timeline.of(plan.stages, plan.schedule, plan.training, count), [ipu.ipu for ipu in plan.ipus]
    end = max(slot.start + slot.length for slot in slots) or 1
    for slot in slots:
        row, colour = rows.index(slot.ipu), _BACKWARD if slot.is_backward else _FORWARD
        axes.barh(row, slot.length, left=slot.start, color=colour, edgecolor="white", linewidth=0.5, height=0.7)
        if slot.length > end / 70:
            axes.text(slot.start + slot.length / 2, row, slot.micro_batch, ha="center", va="center", fontsize=7)
    axes.set(yticks=range(len(rows)), yticklabels=[f"IPU {ipu}" for ipu in rows], xticks=[], xlim=(0, end))
    axes.invert_yaxis()
    axes.set_xlabel("time, if it followed FLOPs; the numbers are micro-batches")
    shortened = "" if count == plan.count else f", shortened to {count} micro-batches"
    bound = f": utilisation at most {plan.utilisation_bound:.0%}" if plan.utilisation_bound else ""
    axes.set_title(f"One window{shortened}{bound}", loc="left")
