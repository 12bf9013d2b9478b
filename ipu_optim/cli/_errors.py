"""Ending a command on a user's mistake with one message, and no traceback."""

from __future__ import annotations

import contextlib
from typing import Iterator

import click

from ipu_optim.errors import BackendError, ConfigError


@contextlib.contextmanager
def user_errors() -> Iterator[None]:
    try:
        yield
    except (BackendError, ConfigError, OSError) as error:
        raise click.ClickException(str(error)) from error
