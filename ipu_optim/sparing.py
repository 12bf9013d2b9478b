"""Keeping a program that a tool only looks at, or times, from changing what the user has stored."""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import io
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, Iterator

import tensorflow as tf

from ipu_optim._compat.intercepting import intercept

_CACHES = {"__pycache__", ".cache", ".keras"}
_scratch: list[str] = []


@contextlib.contextmanager
def checkpoints_spared() -> Iterator[None]:
    """Inside the block, TensorFlow and Keras save nothing. Summaries and the trainer's runs go to a scratch folder."""
    _intercept_writers()
    with tempfile.TemporaryDirectory(prefix="ipu-optim-") as folder:
        _scratch.append(folder)
        try:
            yield
        finally:
            _scratch.pop()


def folder_for(wanted: Any) -> Any:
    """Return the folder that a program asks for, or a new one while checkpoints are spared."""
    return tempfile.mkdtemp(dir=_scratch[-1]) if _scratch else wanted


@functools.lru_cache(maxsize=None)
def _intercept_writers() -> None:
    v1 = tf.compat.v1
    for owner, names in (
        (v1.train.Saver, ["save"]),
        (v1.train.Checkpoint, ["save", "write"]),
        (v1.train.CheckpointSaverHook, ["after_create_session"]),
        (tf.train.Checkpoint, ["save", "write"]),
        (tf.train.CheckpointManager, ["save"]),
        (tf.keras.Model, ["save", "save_weights"]),
    ):
        for name in names:
            intercept(owner, name, _skipped)
    for owner, name in (tf.summary, "create_file_writer"), (v1.summary.FileWriter, "__init__"):
        intercept(owner, name, functools.partial(_redirected, inspect.signature(getattr(owner, name))))


def _skipped(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return "" if _scratch else proceed(*args, **kwargs)  # Some of them return the path that they have written.


def _redirected(signature: inspect.Signature, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    bound = signature.bind(*args, **kwargs)
    bound.arguments["logdir"] = folder_for(bound.arguments["logdir"])
    return proceed(*bound.args, **bound.kwargs)


def spare_files(older_than: float, own_folder: str | None = None) -> None:
    """For the rest of this process, Python's own functions change no file that was last written before that time.

    A program that opens one for writing gets a copy. Deleting or replacing one is a `PermissionError`. Caches, and
    the tool's `own_folder`, are left to themselves.
    """
    stock_open = io.open
    copies: dict[str, str] = {}

    def is_old(name: Any) -> bool:
        path = Path(os.path.realpath(os.fsdecode(name)))
        is_own = own_folder is not None and Path(own_folder) in path.parents
        is_data = _CACHES.isdisjoint(path.parts) and not is_own and path.is_file()
        return is_data and path.stat().st_size > 0 and path.stat().st_mtime < older_than

    def open_a_copy(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        path = "" if isinstance(file, int) else os.path.realpath(os.fsdecode(file))
        if path and path not in copies and set(mode) & set("wa+") and is_old(path):
            copy = os.path.join(folder_for(None), os.path.basename(path))
            copies[path] = copy if "w" in mode else shutil.copyfile(path, copy)
        if path in copies:
            kwargs.pop("opener", None)  # That of an older pathlib goes to its own path.
        return stock_open(copies.get(path, file), mode, *args, **kwargs)

    def refuse_losses(event: str, args: tuple[Any, ...]) -> None:
        """A name that is relative to a descriptor comes from `rmtree`, whose whole folder was looked at before."""
        if event in ("os.rename", "shutil.rmtree") or (event == "os.remove" and args[1] < 0):
            named = args[:2] if event == "os.rename" else args[:1]
            lost = Path(os.fsdecode(args[0])).rglob("*") if event == "shutil.rmtree" else named
            for path in filter(is_old, lost):
                raise PermissionError(f"The program would delete or replace {path}. Give it another folder to work in.")

    builtins.open = io.open = open_a_copy
    sys.addaudithook(refuse_losses)
