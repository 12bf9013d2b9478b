"""`ipu-optim run`"""

from __future__ import annotations

import contextlib
import os
import sys
import warnings

import click

from ipu_optim.backend import choice, install
from ipu_optim.cli import _arithmetic, _script
from ipu_optim.cli._errors import user_errors
from ipu_optim.errors import IpuWarning


@click.command(context_settings=_script.COMMAND)
@_script.tf1_option
@click.option(
    "--arithmetic",
    type=click.Choice(["cpu", "ipu"]),
    help="Whose float16 the fallback has. With ipu it saturates, rounds and traps as IPUConfig says. The default is "
    "IPU_OPTIM_ARITHMETIC, or ipu.",
)
@click.option(
    "--lost-values",
    is_flag=True,
    help="End with a table of the ops whose float16 results saturated or were flushed to zero. Counting takes time.",
)
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(tf1: bool, arithmetic: str | None, lost_values: bool, script: str, args: tuple[str, ...]) -> None:
    """Run SCRIPT as Python would, with tensorflow.python.ipu importable.

    Without Graphcore's SDK, or with IPU_OPTIM_BACKEND=cpu, that is the CPU fallback.
    """
    if _script.is_config(script):
        raise click.UsageError(f"{script} is a config. Train it with: ipu-optim train {script} --run-dir DIR")
    with user_errors():
        install()
        _choose(arithmetic, lost_values)
    from ipu_optim.cpu import hooks

    with contextlib.ExitStack() as stack:
        counts = stack.enter_context(hooks.counting_lost_values()) if lost_values else {}
        try:
            _script.run(script, args, tf1=tf1)
        except Exception as error:
            _script.show_failure(error, script, tf1=tf1, command="run")
            sys.exit(1)
        finally:
            _arithmetic.show(counts)


def _choose(name: str | None, lost_values: bool) -> None:
    from ipu_optim.cpu import hooks

    if name:  # Through the environment, so that it reaches the processes that the script starts.
        os.environ[hooks.ARITHMETIC_VARIABLE] = name
    if not hooks.uses_ipu_arithmetic() and lost_values:
        raise click.UsageError("--lost-values counts under the IPU's arithmetic. Add --arithmetic ipu.")
    if (hooks.arithmetic_is_chosen() or lost_values) and choice().is_sdk:
        warnings.warn(hooks.ARITHMETIC_IS_NOT_FOR_THE_SDK, IpuWarning, stacklevel=2)
