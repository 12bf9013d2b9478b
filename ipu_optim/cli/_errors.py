"""How every command tells of a user's mistake, a warning or a signal: in one message, with no traceback."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Iterator

import click

from ipu_optim.errors import BackendError, ConfigError, WorkerError
from ipu_optim.training.errors import Interrupted, TrainingError


@contextlib.contextmanager
def user_errors() -> Iterator[None]:
    # catch_warnings would also undo the filters of the libraries that are first imported inside the block.
    previous, warnings.showwarning = warnings.showwarning, show_warning
    try:
        yield
    except BrokenPipeError:  # As after `| head`. Click ends quietly on it.
        raise
    except (BackendError, ConfigError, OSError, TrainingError, WorkerError) as error:
        raise click.ClickException(str(error)) from error
    except Interrupted as stop:
        click.echo(stop, err=True)
        raise click.exceptions.Exit(128 + stop.signal) from None
    finally:
        warnings.showwarning = previous


def show_warning(message: object, *_: Any, **__: Any) -> None:
    click.echo(f"Warning: {message}", err=True)
