"""`ipu-optim run`"""

from __future__ import annotations

import runpy
import sys
from pathlib import Path

import click

from ipu_optim.backend import install
from ipu_optim.cli._errors import user_errors


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(script: str, args: tuple[str, ...]) -> None:
    """Run SCRIPT as Python would, with tensorflow.python.ipu importable.

    Without Graphcore's SDK, or with IPU_OPTIM_BACKEND=cpu, that is the CPU fallback.
    """
    with user_errors():
        install()
    sys.argv = [script, *args]
    sys.path.insert(0, str(Path(script).resolve().parent))
    runpy.run_path(script, run_name="__main__")
