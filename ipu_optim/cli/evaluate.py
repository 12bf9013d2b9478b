"""`ipu-optim evaluate`"""

from __future__ import annotations

import contextlib
import json
import math
import sys

import click

from ipu_optim.cli._errors import show_traceback, user_errors
from ipu_optim.cli._source import ignore_option


@click.command()
@click.argument("config", required=False, type=click.Path(exists=True, dir_okay=False))
@click.option("--run-dir", type=click.Path(exists=True, file_okay=False), help="Score this run's newest checkpoint.")
@click.option("--best", is_flag=True, help="Take the run's best checkpoint instead.")
@click.option("--weights", type=click.Path(exists=True, dir_okay=False), help="Score a file that export wrote.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Change the config, as in task.path=b.txt.")
@ignore_option
@click.option("--json", "as_json", is_flag=True, help="Print the scores as JSON.")
def evaluate(
    config: str | None,
    run_dir: str | None,
    best: bool,
    weights: str | None,
    settings: tuple[str, ...],
    ignore: tuple[str, ...],
    as_json: bool,
) -> None:
    """Score a run's checkpoint, or exported weights, on the validation data of the task that CONFIG names.

    Nothing is trained or written. With no CONFIG, that is the built-in text task.
    """
    if bool(run_dir) == bool(weights) or (best and not run_dir):
        raise click.UsageError("Give either --run-dir, perhaps with --best, or --weights.")
    from ipu_optim import training

    sys.excepthook = show_traceback
    with user_errors(), contextlib.redirect_stdout(sys.stderr):  # The task may print.
        scores = training.evaluate(
            config, run_dir=run_dir, best=best, weights=weights, settings=settings, ignore=ignore
        )
    if as_json:
        click.echo(json.dumps({name: score if math.isfinite(score) else None for name, score in scores.items()}))
    else:
        click.echo("  ".join(f"{name} {score:.5g}" for name, score in scores.items()))
