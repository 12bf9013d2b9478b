"""`ipu-optim run`"""

from __future__ import annotations

import builtins
import functools
import os
import re
import runpy
import sys
import traceback
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from ipu_optim.backend import choice, install
from ipu_optim.cli import _arithmetic
from ipu_optim.cli._errors import user_errors
from ipu_optim.errors import IpuWarning

_GRAPH_MODE = re.compile(rb"^[^#\n]*\b(?:tf|v1)\.(?:\w+\.)*(?:\w*Session|placeholder)\(", re.MULTILINE)


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.option("--tf1", is_flag=True, help="Give the script's `import tensorflow` the API of TensorFlow 1.")
@click.option(
    "--arithmetic",
    type=click.Choice(["cpu", "ipu"]),
    help="With ipu, the fallback saturates, rounds and traps as IPUConfig says, and reports the float16 values that "
    "were lost. The default is IPU_OPTIM_ARITHMETIC, or cpu.",
)
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(tf1: bool, arithmetic: str | None, script: str, args: tuple[str, ...]) -> None:
    """Run SCRIPT as Python would, with tensorflow.python.ipu importable.

    Without Graphcore's SDK, or with IPU_OPTIM_BACKEND=cpu, that is the CPU fallback.
    """
    with user_errors():
        install()
        _choose(arithmetic)
    from ipu_optim.cpu._engine import tally

    with tally.collecting() as counts:
        try:
            _run_script(script, args, tf1=tf1)
        finally:
            _arithmetic.show(counts)


def _choose(name: str | None) -> None:
    from ipu_optim.cpu._engine import arithmetic

    if name:  # Through the environment, so that it reaches the processes that the script starts.
        os.environ[arithmetic.VARIABLE] = name
    if (arithmetic.is_the_ipus() or name) and choice().is_sdk:
        warnings.warn(arithmetic.NOT_FOR_THE_SDK, IpuWarning, stacklevel=2)


def _run_script(script: str, args: tuple[str, ...], *, tf1: bool) -> None:
    if tf1:
        _serve_tensorflow_1()
    sys.argv = [script, *args]
    sys.path.insert(0, str(Path(script).resolve().parent))
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception as error:  # Click would turn some of these into a bare "Aborted!".
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        if not tf1 and _looks_like_tensorflow_1(error, Path(script).resolve()):
            click.echo(f"\nThis looks like a TensorFlow 1 program. Try: ipu-optim run --tf1 {script}", err=True)
        sys.exit(1)


def _looks_like_tensorflow_1(error: Exception, script: Path) -> bool:
    """Whether a program missed a name that only version 1 has, or uses sessions with eager mode left on."""
    import tensorflow as tf

    missing = re.match(r"module 'tensorflow(?:\._api\.v2)?([\w.]*)' has no attribute '(\w+)'", str(error))
    if missing and isinstance(error, AttributeError):
        path = [*missing[1].split(".")[1:], missing[2]]
        return functools.reduce(lambda module, name: getattr(module, name, None), path, tf.compat.v1) is not None
    modules = [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
    files = {script, *(Path(module["__file__"]) for module in modules if _is_the_programs(module))}
    own = [file for file in files if script.parent in file.parents and file.is_file()]
    return tf.executing_eagerly() and any(_GRAPH_MODE.search(file.read_bytes()) for file in own)


def _serve_tensorflow_1() -> None:
    """Make `tensorflow` mean `tensorflow.compat.v1` in the program's own files. Libraries still need version 2."""
    import tensorflow as tf

    tf.compat.v1.disable_v2_behavior()
    stock_import = builtins.__import__

    def versioned_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if name == "tensorflow" and not level and _is_the_programs(globals or {}):
            return tf.compat.v1
        return stock_import(name, globals, locals, fromlist, level)

    builtins.__import__ = versioned_import


def _is_the_programs(module: dict[str, Any]) -> bool:
    folders = Path(module.get("__file__") or "").parts
    installed = "site-packages" in folders or "dist-packages" in folders
    return bool(folders) and not installed and module["__name__"].partition(".")[0] != "ipu_optim"
