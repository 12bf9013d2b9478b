"""`ipu-optim train`"""

from __future__ import annotations

import sys

import click

from ipu_optim.cli._errors import show_traceback, user_errors
from ipu_optim.cli._source import ignore_option


@click.command()
@click.argument("config", required=False, type=click.Path(exists=True, dir_okay=False))
@click.option("--run-dir", required=True, type=click.Path(file_okay=False), help="The folder for checkpoints and logs.")
@click.option("--steps", type=click.IntRange(min=1), help="The step to end at.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Change the config, as in task.width=64.")
@ignore_option
@click.option("--workers", type=click.IntRange(min=1), default=1, help="Train in this many processes on this machine.")
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=300.0,
    show_default=True,
    help="How many seconds a worker waits for the others.",
)
def train(
    config: str | None,
    run_dir: str,
    steps: int | None,
    settings: tuple[str, ...],
    ignore: tuple[str, ...],
    workers: int,
    timeout: float,
) -> None:
    """Train the task that CONFIG names, or go on from the run folder's newest checkpoint.

    With no CONFIG, Adam trains the built-in text task. With TF_CONFIG set, or under horovodrun, this is one
    worker of several.
    """
    from ipu_optim import training
    from ipu_optim.training.cluster import launcher

    sys.excepthook = show_traceback
    with user_errors():
        if workers > 1:
            options = [f"--run-dir={run_dir}", f"--timeout={timeout}", *(f"--set={each}" for each in settings)]
            options += [f"--ignore={key}" for key in ignore]
            options += [*([f"--steps={steps}"] if steps else []), *(["--", config] if config else [])]
            sys.exit(launcher.launch([sys.executable, "-m", "ipu_optim", "train", *options], workers, timeout))
        place = launcher.attach()
        if place:
            from ipu_optim.replicas.workers import connect_locally

            connect_locally(*place, timeout)
        training.train(config, run_dir=run_dir, steps=steps, settings=settings, ignore=ignore, timeout=timeout)
