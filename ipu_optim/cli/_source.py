"""The options that several commands share, most of which say how to read a config."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any, Callable, Sequence, TypeVar

import click

if TYPE_CHECKING:
    from ipu_optim.config.loading import Loaded

Command = TypeVar("Command", bound=Callable[..., Any])

ignore_option = click.option(
    "--ignore", multiple=True, metavar="KEY", help="Read the config without this key, as if it were absent. Repeatable."
)
ipu_version_option = click.option(
    "--ipu-version",
    type=click.Choice(["ipu1", "ipu2", "ipu21"]),
    help="What --compile-only compiles for.  [default: ipu2]",
)
_OPTIONS = [
    click.argument("file"),
    click.option(
        "--set",
        "settings",
        multiple=True,
        metavar="KEY=VALUE",
        help="Change one of the file's settings, or a native option. Dots lead into sections. Repeatable.",
    ),
    ignore_option,
    click.option("--optimizer", metavar="NAME", help="Use this optimizer in place of the file's."),
    click.option("--dialect", metavar="NAME", help="The file's dialect, if it is not recognised."),
    click.option("--key", metavar="NAME", help="The block to read, in a file that holds several configs."),
    click.option("--base", metavar="FILE", help="Defaults to lay the file over, such as a Model Garden experiment's."),
    click.option("--total-steps", type=int, metavar="N", help="The run's length in updates."),
    click.option("--num-examples", type=int, metavar="N", help="Examples per epoch, for lengths in epochs."),
]


def source_options(command: Command) -> Command:
    """Give a command FILE and the options above. It passes them on to `load_source`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def check_ipu_version(version: str | None, compile_only: bool) -> None:
    if version and not compile_only:
        raise click.UsageError("--ipu-version only acts with --compile-only. Add that, or remove it.")


def quiet_tensorflow() -> None:
    """Keep TensorFlow's remarks on kernels and GPUs out of a command that trains nothing."""
    if "tensorflow" not in sys.modules:
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"


def load_source(
    file: str, settings: Sequence[str], optimizer: str | None, *, even_if_refused: bool = False, **arguments: Any
) -> Loaded:
    from ipu_optim.config.translation import translate

    translation = translate(file, settings, overrides={"optimizer": optimizer} if optimizer else None, **arguments)

    quiet_tensorflow()
    from ipu_optim.config import loading  # Only now, so that a mistake in the file need not wait for TensorFlow.

    return loading.describe(translation) if even_if_refused else loading.build(translation)
