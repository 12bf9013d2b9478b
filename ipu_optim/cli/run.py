"""`ipu-optim run`"""

from __future__ import annotations

import builtins
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

import click

from ipu_optim.backend import install
from ipu_optim.cli._errors import user_errors


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.option("--tf1", is_flag=True, help="Give the script's `import tensorflow` the API of TensorFlow 1.")
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(tf1: bool, script: str, args: tuple[str, ...]) -> None:
    """Run SCRIPT as Python would, with tensorflow.python.ipu importable.

    Without Graphcore's SDK, or with IPU_OPTIM_BACKEND=cpu, that is the CPU fallback.
    """
    with user_errors():
        install()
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
        sys.exit(1)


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
