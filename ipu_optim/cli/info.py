"""`ipu-optim info`"""

from __future__ import annotations

import platform

import click

from ipu_optim import __version__
from ipu_optim.backend import backend, choice
from ipu_optim.cli._errors import user_errors


@click.command()
def info() -> None:
    """Print versions, the backend in use, and why it was chosen."""
    import keras
    import numpy
    import tensorflow

    click.echo(f"ipu-optim   {__version__}")
    click.echo(f"python      {platform.python_version()}")
    for module in (tensorflow, keras, numpy):
        click.echo(f"{module.__name__:<12}{module.__version__}")
    with user_errors():
        click.echo(f"backend     {backend()}, because {choice().reason}")
