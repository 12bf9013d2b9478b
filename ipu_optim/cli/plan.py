"""`ipu-optim plan`"""

from __future__ import annotations

import functools
import json
import os
from pathlib import Path

import click

from ipu_optim.cli import _charts, _script
from ipu_optim.cli._errors import user_errors
from ipu_optim.device.memory import IPU_BYTES


@click.command(context_settings=_script.COMMAND)
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
@click.option("--plot", type=click.Path(dir_okay=False), help="Draw the stages and the schedule into this image.")
@click.option("--loss-scale", is_flag=True, help="Run a few micro-batches, to find the loss scales that suit float16.")
@click.option("--micro-batches", type=click.IntRange(min=1), help="How many, with --loss-scale.  [default: 4]")
@click.option(
    "--ipu-memory", type=click.FloatRange(min=1e-6), metavar="MB", help="One IPU's memory.  [default: 941, a Mk2's]"
)
@_script.tf1_option
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def plan(
    as_json: bool,
    plot: str | None,
    loss_scale: bool,
    micro_batches: int | None,
    ipu_memory: float | None,
    tf1: bool,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Run SCRIPT up to its first pipeline, and report that pipeline's balance, memory and loss scale.

    SCRIPT may also be a trainer's config. This always uses the CPU fallback. What the script prints goes to standard
    error. Options come before SCRIPT.
    """
    if micro_batches and not loss_scale:
        raise click.UsageError("--micro-batches only acts with --loss-scale. Add that, or remove it.")
    figure = _figure_for(plot) if plot else None
    picture = plot and Path(plot).resolve()  # The script may change the directory.
    os.environ["IPU_OPTIM_BACKEND"] = "cpu"
    import ipu_optim
    from ipu_optim.cli import _plan_picture, _plan_text

    memory = round(ipu_memory * 1e6) if ipu_memory else IPU_BYTES
    planning = functools.partial(
        ipu_optim.plan, loss_scale=loss_scale, micro_batches=micro_batches or 4, ipu_memory=memory
    )
    with user_errors():
        goal = "its pipeline had run" if loss_scale else "it reached a pipeline"
        made = _script.examined(script, args, planning, tf1=tf1, command="plan", goal=goal)
        if as_json:
            click.echo(json.dumps(made.to_dict(), indent=2))
        else:
            _plan_text.show(made)
        if figure:
            _plan_picture.draw(made, figure).savefig(picture)


def _figure_for(path: str) -> object:
    """Refuse a picture that could not be saved, before the script takes its time."""
    figure = _charts.new_figure(10, 6.4)
    kinds = figure.canvas.get_supported_filetypes()
    if Path(path).suffix[1:].lower() not in kinds or not Path(path).resolve().parent.is_dir():
        raise click.BadParameter("give a .png, .svg or .pdf file in a folder that exists.", param_hint="--plot")
    return figure
