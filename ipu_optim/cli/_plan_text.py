"""A plan in the terminal."""

from __future__ import annotations

from rich.console import Console
from rich.text import Text

from ipu_optim.cli import _display
from ipu_optim.planning.results import Ipu, Plan, Window
from ipu_optim.planning.scales import TOLERATED
from ipu_optim.planning.units import power_of_two, short

_BAR = 16
_BESIDE_THE_BAR = 74
"""How many columns the rest of the widest table takes."""


def title(plan: Plan) -> str:
    count = f"{plan.count} micro-batches" if plan.count else "a count that is set at run time"
    work = "Training" if plan.training else "Inference"
    return f"{work} in {len(plan.stages)} stages on {len(plan.ipus)} IPU(s): {plan.schedule}, {count}"


def stash_of(plan: Plan, ipu: Ipu) -> int:
    """Return the bytes of activations that wait on the chip."""
    if "stash" not in plan.on_chip:
        return 0
    return ipu.stash_bytes_with_recomputation if plan.recomputation else ipu.stash_bytes


def show(plan: Plan) -> None:
    out = _display.console()
    out.print(title(plan), style="bold")
    _stages(out, plan)
    _memory(out, plan)
    _bounds(out, plan)
    if plan.loss_scale:
        _scales(out, plan.loss_scale)
    for heading, lines, style in (("Advice", plan.advice, "bold"), ("Problems", plan.problems, "bold yellow")):
        if lines:
            _display.heading(out, heading, style=style)
            _display.columns(out, [("-", line) for line in lines], ["dim", ""])


def _bar(out: Console, share: float) -> Text:
    full, empty = ("#", ".") if out.options.ascii_only else ("█", "░")
    width = min(max(out.width - _BESIDE_THE_BAR, 4), _BAR)
    length = min(round(share * width), width)
    return Text.assemble((full * length, "red" if share > 1 else "cyan"), (empty * (width - length), "dim"))


def _table(out: Console, header: list[str], rows: list[list[str | Text]]) -> None:
    _display.columns(out, [[Text(cell, "dim") for cell in header], *rows], [""] * len(header))


def _name(ipu: int) -> str:
    return "all" if ipu < 0 else str(ipu)


def _stages(out: Console, plan: Plan) -> None:
    _display.heading(out, "Stages", "exact; FLOPs of matrix products and convolutions, for one micro-batch")
    most = max(stage.flops for stage in plan.stages) or 1
    rows: list[list[str | Text]] = [
        [
            *(str(number), _name(stage.ipu), short(stage.parameters)),
            *(short(stage.forward_flops, "FLOP"), short(stage.backward_flops, "FLOP"), _bar(out, stage.flops / most)),
            *(short(stage.output_bytes, "B"), str(stage.stash_depth)),
        ]
        for number, stage in enumerate(plan.stages)
    ]
    _table(out, ["stage", "IPU", "parameters", "forward", "backward", "", "passes on", "stash depth"], rows)


def _memory(out: Console, plan: Plan) -> None:
    offloaded = [kind for kind in ("weights", "accumulators", "state") if kind not in plan.on_chip]
    _display.heading(out, "Memory", f"exact; offloaded: {', '.join(offloaded) or 'nothing'}")
    rows: list[list[str | Text]] = [
        [
            _name(ipu.ipu),
            *(
                short(size, "B")
                for size in (ipu.weight_bytes, ipu.accumulator_bytes, ipu.state_bytes, ipu.on_chip_bytes)
            ),
            _bar(out, ipu.on_chip_bytes / plan.ipu_memory),
            Text("cannot fit", "bold red") if ipu.cannot_fit else f"{ipu.on_chip_bytes / plan.ipu_memory:.0%}",
        ]
        for ipu in plan.ipus
    ]
    _table(out, ["IPU", "weights", "accumulators", "state", "on chip", f"of {short(plan.ipu_memory, 'B')}", ""], rows)


def _bounds(out: Console, plan: Plan) -> None:
    _display.heading(out, "Bounds", "code, temporaries and the peaks of single tiles come on top, and are not known")
    if plan.utilisation_bound is None:
        rows = [("balance", f"at most {plan.balance:.0%}")]
    elif plan.schedule == "Sequential":
        rows = [("utilisation", f"at most {plan.utilisation_bound:.0%}: one IPU works at a time")]
    else:
        rows = [
            ("utilisation", f"at most {plan.utilisation_bound:.0%}, from the FLOPs in each step of the schedule"),
            ("balance", f"{plan.balance:.0%}, the most that any count can reach"),
            ("ramp", f"{plan.ramp:.0%}, with equal stages and steps of equal length"),
        ]
    for ipu in (ipu for ipu in plan.ipus if ipu.stash_bytes or ipu.stash_bytes_with_recomputation):
        sizes = f"{short(ipu.stash_bytes, 'B')} before fusion, or {short(ipu.stash_bytes_with_recomputation, 'B')}"
        too_much = ipu.on_chip_bytes + stash_of(plan, ipu) > plan.ipu_memory and not ipu.cannot_fit
        remark = "; it is offloaded" if "stash" not in plan.on_chip else "; more than is left" if too_much else ""
        state = {True: "which is on", False: "which is off", None: "which is not configured yet"}[plan.recomputation]
        rows.append((f"stash, IPU {_name(ipu.ipu)}", f"{sizes} with recomputation, {state}{remark}"))
    _display.columns(out, rows, ["", ""])


def _scales(out: Console, window: Window) -> None:
    _display.heading(out, "Loss scale", f"from {window.micro_batches} micro-batch(es), and for these weights only")
    rows = [
        ("ceiling", power_of_two(window.ceiling), f"above it, {window.ceiling_tensor} overflows"),
        ("floor", power_of_two(window.floor), f"below it, over {TOLERATED:.1%} is lost, most of {window.floor_tensor}"),
    ]
    if window.accumulated_ceiling:
        rows.insert(1, ("for sums", power_of_two(window.accumulated_ceiling), "above it, a float16 sum may overflow"))
    _display.columns(out, rows, ["", "bold", ""])
    if window.floor > window.ceiling:
        out.print("  No scale meets both. Keep the limiting layers in float32, or take the ceiling.")
    shown = window.underflow[:: -(-len(window.underflow) // 6)]
    lines = [
        ["scale", *(power_of_two(loss.scale) for loss in shown)],
        ["weights' gradients lost", *(f"{loss.of_weights:.2%}" for loss in shown)],
        ["activations' gradients lost", *(f"{loss.of_activations:.2%}" for loss in shown)],
    ]
    out.print()
    _display.columns(out, lines, ["dim", *[""] * len(shown)])
