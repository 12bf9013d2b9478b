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
import time
from pathlib import Path
from typing import Any, Callable, Iterator

import h5py
import tensorflow as tf

from ipu_optim._compat.files import file_system
from ipu_optim._compat.intercepting import intercept

Proceed = Callable[..., Any]
_FILE_CLOCK_TICK = 0.02
"""By so many seconds, a file's times may lag the clock."""


@contextlib.contextmanager
def files_spared(older_than: float | None = None, own_folder: str | None = None) -> Iterator[None]:
    """Inside the block, no file changes that was there at its start, or at the time `older_than`.

    TensorFlow and Keras save no model or checkpoint. Summaries and the trainer's runs go to a scratch folder. A program
    that opens an old file for writing gets a copy, and deleting or replacing one is a `PermissionError`. The user's
    caches, and the tool's `own_folder`, are left to themselves.
    """
    _intercept_savers(), _intercept_files()
    if older_than is None:
        older_than = time.time()
        time.sleep(_FILE_CLOCK_TICK)
    with tempfile.TemporaryDirectory(prefix="ipu-optim-") as scratch:
        _guards.append(_Guard(scratch, older_than, own_folder))
        stock_open = builtins.open
        builtins.open = io.open = functools.partial(_opening, stock_open)
        try:
            yield
        finally:
            builtins.open = io.open = stock_open
            _guards.pop()


def folder_for(wanted: Any) -> Any:
    """Return the folder that a program asks for, or a new one while files are spared."""
    return tempfile.mkdtemp(dir=_guards[-1].scratch) if _guards else wanted


class _Guard:
    def __init__(self, scratch: str, older_than: float, own_folder: str | None) -> None:
        self.scratch, self._older_than = scratch, older_than
        self._copies: dict[str, str] = {}
        caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache", "~/.keras", *filter(None, [own_folder])
        folders = {Path(os.path.realpath(os.path.expanduser(name))) for name in caches}
        self._free = folders - {Path.cwd(), *Path.cwd().parents}

    def is_old(self, name: Any) -> bool:
        path = Path(os.path.realpath(os.fsdecode(name)))
        is_data = "__pycache__" not in path.parts and self._free.isdisjoint(path.parents) and os.path.isfile(path)
        return is_data and path.stat().st_ctime < self._older_than

    def in_place_of(self, name: Any, mode: str) -> Any:
        """Return the file to open. Once one has a copy, that is also what is read."""
        if not isinstance(name, (str, bytes, os.PathLike)):
            return name
        path = os.path.realpath(os.fsdecode(name))
        if path not in self._copies and set(mode) & set("wa+") and self.is_old(path):
            copy = os.path.join(folder_for(None), os.path.basename(path))
            self._copies[path] = copy if "w" in mode else shutil.copyfile(path, copy)
        return self._copies.get(path, name)

    def refuse_loss_of(self, *names: Any) -> None:
        for path in filter(self.is_old, names):
            raise PermissionError(
                f"The program would delete or replace {os.fsdecode(path)}. Give it another folder to work in."
            )

    def see(self, event: str, args: tuple[Any, ...]) -> None:
        """A name that is relative to a descriptor comes from `rmtree`, whose whole folder was looked at before."""
        if isinstance(args[0], int):
            return
        if event == "shutil.rmtree":
            self.refuse_loss_of(*Path(os.fsdecode(args[0])).rglob("*"))
        elif event == "os.rename":
            self.refuse_loss_of(*args[:2])
        elif event == "os.truncate" or (event == "os.remove" and args[1] < 0):
            self.refuse_loss_of(args[0])
        elif event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and not args[2] & os.O_EXCL:
            is_lock = os.path.isfile(args[0]) and os.path.getsize(args[0]) == 0
            self.refuse_loss_of(*([] if is_lock else args[:1]))


_guards: list[_Guard] = []


@functools.lru_cache(maxsize=None)
def _intercept_savers() -> None:
    v1 = tf.compat.v1
    for owner, names in (
        (v1.train.Saver, ["save"]),
        (v1.train.Checkpoint, ["save", "write"]),
        (v1.train.CheckpointSaverHook, ["after_create_session"]),
        (tf.train.Checkpoint, ["save", "write"]),
        (tf.train.CheckpointManager, ["save"]),
        (tf.keras.Model, ["save", "save_weights", "export"]),
    ):
        for name in filter(functools.partial(hasattr, owner), names):
            intercept(owner, name, _skipped)
    functions = {"save": tf.saved_model.save, "save_model": tf.keras.models.save_model}
    for module in filter(inspect.ismodule, list(sys.modules.values())):  # Each that has imported one has its own name.
        for name in (name for name, function in functions.items() if vars(module).get(name) is function):
            intercept(module, name, _skipped)
    for owner, name in (tf.summary, "create_file_writer"), (v1.summary.FileWriter, "__init__"):
        intercept(owner, name, functools.partial(_redirected, inspect.signature(getattr(owner, name))))


def _skipped(proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
    return "" if _guards else proceed(*args, **kwargs)  # Some of them return the path that they have written.


def _redirected(signature: inspect.Signature, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
    bound = signature.bind(*args, **kwargs)
    bound.arguments["logdir"] = folder_for(bound.arguments["logdir"])
    return proceed(*bound.args, **bound.kwargs)


@functools.lru_cache(maxsize=None)
def _intercept_files() -> None:
    def on_event(event: str, args: tuple[Any, ...]) -> None:
        if _guards and event in {"open", "os.remove", "os.rename", "os.truncate", "shutil.rmtree"}:
            _guards[-1].see(event, args)

    def opening_hdf5(proceed: Proceed, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        return proceed(file, _in_place_of(name, mode or "r"), mode, *args, **kwargs)

    def losing(lost: Callable[..., Any], proceed: Proceed, *args: Any) -> Any:
        for guard in _guards[-1:]:
            guard.refuse_loss_of(*lost(*args))
        return proceed(*args)

    sys.addaudithook(on_event)
    intercept(h5py.File, "__init__", opening_hdf5)
    intercept(file_system, "WritableFile", lambda proceed, file, mode: proceed(_in_place_of(file, mode), mode))
    for name in "BufferedInputStream", "Stat":
        intercept(file_system, name, lambda proceed, file, *rest: proceed(_in_place_of(file, "r"), *rest))
    losses: dict[str, Callable[..., Any]] = {
        "DeleteFile": lambda file: [file],
        "DeleteRecursively": lambda folder: [folder, *Path(os.fsdecode(folder)).rglob("*")],
        "RenameFile": lambda source, target, overwrite: [source, target],
        "CopyFile": lambda source, target, overwrite: [target] if overwrite else [],
    }
    for name, lost in losses.items():
        intercept(file_system, name, functools.partial(losing, lost))


def _opening(proceed: Proceed, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    chosen = _in_place_of(file, mode)
    if chosen is not file:
        kwargs.pop("opener", None)  # That of an older pathlib goes to its own path.
    return proceed(chosen, mode, *args, **kwargs)


def _in_place_of(name: Any, mode: str | bytes) -> Any:
    return _guards[-1].in_place_of(name, os.fsdecode(mode)) if _guards else name
