"""The `ipu-optim` command. Each command imports TensorFlow only when it runs, so `--help` is quick."""

from __future__ import annotations

import importlib
import importlib.util
import os
import pkgutil
from pathlib import Path
from typing import Any, Sequence

import click

from ipu_optim import __version__
from ipu_optim.errors import printable


def _commands() -> Sequence[click.Command]:
    """Each public module of this package defines the command of its name."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    return [getattr(importlib.import_module(f"{__name__}.{name}"), name) for name in names]


class _Group(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except click.ClickException as error:  # Click quotes a stray argument, as in `--set tune.storage URL`.
            shown = printable(error.format_message())
            if shown == error.format_message():
                raise
            kind = click.UsageError if isinstance(error, click.UsageError) else click.ClickException
            raise kind(shown) from None


@click.group(cls=_Group, commands=_commands(), context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Optimizers for pipelined TensorFlow on Graphcore IPUs, and a CPU fallback to test them on."""
    # Stock TensorFlow logs its search for a GPU as an error. The SDK's errors are worth reading.
    tensorflow = importlib.util.find_spec("tensorflow")
    has_sdk = tensorflow and tensorflow.origin and Path(tensorflow.origin).with_name("python").joinpath("ipu").exists()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2" if has_sdk else "3")
