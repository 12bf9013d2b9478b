"""How every command tells of a user's mistake, a warning or a signal: in one message, with no traceback."""

from __future__ import annotations

import contextlib
import traceback
import warnings
from typing import Any, Iterator

import click

from ipu_optim.errors import BackendError, ConfigError, WorkerError, printable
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
        raise click.ClickException(printable(str(error))) from error
    except Interrupted as stop:
        click.echo(stop, err=True)
        raise click.exceptions.Exit(128 + stop.signal) from None
    finally:
        warnings.showwarning = previous


def show_traceback(kind: Any, error: BaseException, trace: Any) -> None:
    """An `excepthook` for errors in a user's task, which may quote a URL from the config."""
    click.echo(printable("".join(traceback.format_exception(kind, error, trace))), nl=False, err=True)


def show_warning(message: object, *_: Any, **__: Any) -> None:
    click.echo(f"Warning: {printable(str(message))}", err=True)
