"""Running a user's program: a script as Python would, or a trainer's config."""

from __future__ import annotations

import builtins
import contextlib
import functools
import gc
import re
import runpy
import sys
import tempfile
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, Sequence, TypeVar

import click

from ipu_optim.errors import ConfigError
from ipu_optim.training.errors import TrainingError

_T = TypeVar("_T")
_GRAPH_MODE = re.compile(rb"^[^#\n]*\b(?:tf|v1)\.(?:\w+\.)*(?:\w*Session|placeholder)\(", re.MULTILINE)

COMMAND = {"ignore_unknown_options": True, "allow_interspersed_args": False}
tf1_option = click.option("--tf1", is_flag=True, help="Give the script's `import tensorflow` the API of TensorFlow 1.")


def is_config(source: str) -> bool:
    from ipu_optim.config import reading

    return Path(source).suffix.lower() in reading.SUFFIXES


def check_usage(source: str, args: Sequence[str], *, tf1: bool) -> None:
    if is_config(source) and (args or tf1):
        extra = args[0] if args else "--tf1"
        raise click.UsageError(f"{source} is a config, and {extra} is for a script. Options come before {source}.")


def run(source: str, args: Sequence[str], *, tf1: bool, settings: Sequence[str] = ()) -> None:
    """Run a script, or train a config's task in a scratch folder."""
    if is_config(source):
        from ipu_optim.training import train

        with tempfile.TemporaryDirectory(prefix="ipu-optim-") as folder:
            train(source, run_dir=folder, settings=settings, quiet=True)
        return
    if tf1:
        _serve_tensorflow_1()
    sys.argv = [source, *args]
    sys.path.insert(0, str(Path(source).resolve().parent))
    runpy.run_path(source, run_name="__main__")


def examined(
    script: str,
    args: tuple[str, ...],
    examine: Callable[[Callable[[], None]], _T],
    *,
    tf1: bool,
    command: str,
    goal: str,
) -> _T:
    """Let a tool run a script up to some `goal`. What the script prints goes to standard error, as does its failure."""
    check_usage(script, args, tf1=tf1)
    failures: list[BaseException] = []

    def program() -> None:
        try:
            run(script, args, tf1=tf1)
        except (Exception, SystemExit) as error:
            failures.append(error)
            raise

    gc.set_threshold(100_000)  # Tracing makes millions of objects that all stay alive.
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return examine(program)
    except (Exception, SystemExit) as error:
        if error not in failures or (is_config(script) and isinstance(error, (ConfigError, TrainingError))):
            raise
        if isinstance(error, Exception):
            show_failure(error, script, tf1=tf1, command=command)
        elif isinstance(error.code, str):
            click.echo(error.code, err=True)
        raise click.ClickException(f"{script} failed before {goal}, so there is no {command}.") from None


def show_failure(error: Exception, script: str, *, tf1: bool, command: str) -> None:
    """Print the traceback from the script down. Click would turn some errors into a bare "Aborted!"."""
    frames = error.__traceback__
    while frames and not is_config(script) and frames.tb_frame.f_code.co_filename != script:
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
    if not tf1 and _looks_like_tensorflow_1(error, Path(script).resolve()):
        click.echo(f"\nThis looks like a TensorFlow 1 program. Try: ipu-optim {command} --tf1 {script}", err=True)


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
