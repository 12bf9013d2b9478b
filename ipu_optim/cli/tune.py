"""`ipu-optim tune`"""

from __future__ import annotations

from pathlib import Path

import click

from ipu_optim.cli._errors import user_errors
from ipu_optim.cli._source import ignore_option


@click.command()
@click.argument("config", type=click.Path(exists=True, dir_okay=False))
@click.option(
    "--run-dir",
    type=click.Path(file_okay=False),
    help="The folder for the study and its trials.  [default: CONFIG's name with -study, in the current folder]",
)
@click.option("--trials", type=click.IntRange(min=1), help="How many trials the study should have in the end.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Change the config, as in tune.seed=1.")
@ignore_option
def tune(
    config: str, run_dir: str | None, trials: int | None, settings: tuple[str, ...], ignore: tuple[str, ...]
) -> None:
    """Search the space in CONFIG's tune section, and write the best config to best.yaml.

    The same command goes on with a study that was stopped, or joins one that is running.
    """
    from ipu_optim import training

    changes = [*settings, *([f"tune.trials={trials}"] if trials else [])]
    with user_errors():
        training.tune(config, run_dir=run_dir or f"{Path(config).stem}-study", settings=changes, ignore=ignore)
