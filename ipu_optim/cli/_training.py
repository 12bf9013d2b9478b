"""How the commands that train end."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Iterator

import click

from ipu_optim.cli._errors import user_errors
from ipu_optim.errors import WorkerError
from ipu_optim.training.errors import Interrupted, TrainingError


@contextlib.contextmanager
def plain_messages() -> Iterator[None]:
    """Show warnings and errors without Python's source lines, and exit after a signal as a shell expects."""

    def show(message: Any, *_: Any, **__: Any) -> None:
        click.echo(f"Warning: {message}", err=True)

    try:
        with user_errors(), warnings.catch_warnings():
            warnings.showwarning = show
            yield
    except (TrainingError, WorkerError) as error:
        raise click.ClickException(str(error)) from error
    except Interrupted as stop:
        click.echo(stop, err=True)
        raise click.exceptions.Exit(128 + stop.signal) from None
