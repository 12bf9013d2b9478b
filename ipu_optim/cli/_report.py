"""The page that `explain` prints."""

from __future__ import annotations

from typing import Dict

from rich.console import Console
from rich.text import Text

from ipu_optim.cli import _charts
from ipu_optim.cli._display import columns, console, heading, shown
from ipu_optim.config import explanation
from ipu_optim.config.document import normalize_key
from ipu_optim.config.explanation import Curve, Row
from ipu_optim.config.loading import Loaded
from ipu_optim.config.section import Origin, readable

Memory = Dict[str, Dict[str, float]]
"""The bytes per parameter of each slot, by dtype or by group."""


def show(loaded: Loaded, name: str, curve: Curve | None, steps: list[int], memory: Memory, in_groups: Memory) -> None:
    out = console()
    out.print(Text.assemble((name, "bold"), f": {loaded.dialect} dialect"), soft_wrap=True)
    _options(out, loaded)
    _groups(out, loaded)
    heading(out, "Step")
    parts = explanation.order_of_step(loaded.function)
    columns(out, [(str(number), *part) for number, part in enumerate(parts, 1)], ("dim", "cyan", ""))
    _memory(out, memory, in_groups)
    epochs = explanation.rates_by_epoch(loaded)
    if epochs:
        heading(out, "Learning rate", "set between epochs by `ipu-optim train`")
        columns(out, [(span, shown(rate)) for span, rate in epochs], ("", ""))
    else:
        _rate(out, loaded, curve, steps)
    _group_rates(out, loaded, steps)
    heading(out, "Warnings", "" if loaded.warnings else "none", "bold yellow" if loaded.warnings else "bold")
    _messages(out, loaded, loaded.warnings, "yellow")
    if loaded.refusals:
        heading(out, "Refused", "so the above is only the nearest training that can be built", "bold red")
        _messages(out, loaded, readable(map(str, loaded.refusals)), "red")
    if loaded.trainer_only:
        heading(out, "Refused by from_config", "but honoured by `ipu-optim train`", "bold yellow")
        _messages(out, loaded, [str(refusal) for refusal in loaded.trainer_only], "yellow")


def _messages(out: Console, loaded: Loaded, messages: list[str], style: str) -> None:
    prefixes = (f"{loaded.source}, ", f"{loaded.source}: ")
    short = [message[len(prefixes[0]) :] if message.startswith(prefixes) else message for message in messages]
    columns(out, [("!", message) for message in short], (style, ""))


def _options(out: Console, loaded: Loaded) -> None:
    rows = list(explanation.rows(loaded))
    listed = [row for row in rows if row.origins or row.essential or (row.stated and row.value)]
    heading(out, "Options", "* assumed by default")
    cells = [(row.key, shown(row.value) + ("" if row.origins else " *"), _origin(row, loaded)) for row in listed]
    columns(out, cells, ("cyan", "", "dim"))
    rest = [f"{row.key}={shown(row.value)}" for row in rows if row not in listed and row.value not in (None, False, [])]
    columns(out, [("*", f"Also: {', '.join(rest)}. Every other option is unset, off or 0.")], ("dim", "dim"))


def _groups(out: Console, loaded: Loaded) -> None:
    rows = []
    for label, group in explanation.groups(loaded.function).items():
        keys = [f"{key}={shown(value)}" for key, value in group.to_config().items() if key not in ("name", "match")]
        rows.append((label, " or ".join(group.patterns), ", ".join(keys)))
    if rows:
        heading(out, "Groups", "a weight goes to the first that matches its name")
        columns(out, rows, ("cyan", "", ""))


def _group_rates(out: Console, loaded: Loaded, steps: list[int]) -> None:
    rows = []
    for label, group in explanation.groups(loaded.function).items():
        cells = [explanation.group_rate_at(loaded.function, group, step) for step in steps]
        rows.append((label, *map(shown, cells)))
    if rows and steps:
        heading(out, "Rates of the groups")
        columns(out, [("step", *(f"{step:,}" for step in steps)), *rows], ("cyan", *[""] * len(steps)))


def _origin(row: Row, loaded: Loaded) -> str:
    if not row.origins:
        return "as in the app" if row.stated and loaded.dialect != "native" else "default"

    def describe(origin: Origin) -> str:
        place, key = origin.place, origin.key.rpartition(".")[2]
        if place.source == loaded.source:
            where = f"line {place.line}" if place.line else "the file"
        else:
            where = "command line" if not place.line else str(place)
        return (
            where if normalize_key(key) == row.key.rpartition(".")[2] and len(row.origins) == 1 else f"{key} ({where})"
        )

    first, *others = row.origins
    return ", ".join([describe(first), *(origin.key.rpartition(".")[2] for origin in others)])


def _memory(out: Console, memory: Memory, in_groups: Memory) -> None:
    heading(out, "Optimizer state", "besides weights and gradient accumulators")
    alike = memory["float32"] == memory["float16"]
    kinds = {"parameter": memory["float32"]} if alike else {f"{dtype} parameter": memory[dtype] for dtype in memory}
    kinds.update(
        {f"float32 parameter of group {k}": slots for k, slots in in_groups.items() if slots != memory["float32"]}
    )
    rows = []
    for kind, slots in kinds.items():
        total = f"{sum(slots.values()):.3g} bytes per {kind}"
        rows.append((total, ", ".join(f"{slot} {size:.3g}" for slot, size in slots.items())))
    columns(out, rows, ("", "dim"))


def _rate(out: Console, loaded: Loaded, curve: Curve | None, steps: list[int]) -> None:
    if curve is None:
        heading(out, "Learning rate", "supplied by the last stage")
        return
    heading(out, "Learning rate", "on a logarithmic axis" if curve.logarithmic else "")
    rate_at = loaded.function.learning_rate_at
    if len({rate_at(step) for step in (*curve.sample(200), *steps)}) == 1:
        out.print(f"  {shown(rate_at(curve.first))} at every step")
        return
    for label, bars in _charts.as_text(curve, rate_at, min(out.width - 14, 72), not out.options.ascii_only):
        out.print(Text.assemble((label, "dim"), (bars, "cyan")), soft_wrap=True)
    out.print()
    width = len(f"{max(steps):,}")
    notes = {curve.warmup_end: "end of the warm-up"}
    rows = [(f"step {step:>{width},}", shown(rate_at(step)), notes.get(step, "")) for step in steps]
    columns(out, rows, ("", "", "dim"))
