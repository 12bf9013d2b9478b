"""Locks on folders, and files that survive a crash."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import Callable, Iterator

import filelock

from ipu_optim.training.errors import TrainingError


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create a folder and hold it. The system lets go when the process ends, however it ends."""
    make_folder(folder)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise TrainingError(f"{folder} is in use by another run. Stop that one, or choose another folder.") from None
    with lock:
        yield


def make_folder(folder: Path) -> None:
    check_links(folder)
    folder.mkdir(parents=True, exist_ok=True)


def check_links(path: Path) -> None:
    """Refuse a path that leads through a broken symbolic link. What it pointed to may only be unmounted."""
    for link in filter(is_broken_link, [path, *path.parents]):
        problem = f"{link} is a symbolic link to {os.readlink(link)}, which does not exist"
        raise TrainingError(f"{problem}. Restore that, or remove the link.")


def is_broken_link(path: Path) -> bool:
    return path.is_symlink() and not path.exists()


def remove(path: Path) -> None:
    """Remove whatever has this name. Of a symbolic link, that is the link and never its target."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_text(path: Path, text: str) -> None:
    with written_whole(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def written_whole(path: Path, publish: Callable[[Path, Path], None] = os.replace) -> Iterator[Path]:
    """Yield a name to write under. A reader of `path` finds either all of the old file or all of the new."""
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        partial = Path(folder, path.name)
        yield partial
        sync(partial)
        publish(partial, path)
