"""Locks on folders, and files that survive a crash."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import socket
from pathlib import Path
from typing import Iterator

from ipu_optim.training.errors import TrainingError


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create a folder and hold it. The system lets go when the process ends, however it ends."""
    make_folder(folder)
    with open(folder / ".lock", "a+b", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            owner = file.read().decode(errors="replace") or "another process"
            raise TrainingError(f"{folder} is in use by {owner}. Stop that run, or choose another folder.") from None
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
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
    """Write a file, so that a reader finds either all of the old text or all of the new."""
    with partial_beside(path) as partial:
        partial.write_text(text, encoding="utf-8")
        sync(partial)
        partial.replace(path)


@contextlib.contextmanager
def partial_beside(path: Path) -> Iterator[Path]:
    """Yield a name for this process to write under, and leave nothing of that name behind."""
    partial = path.with_name(f".{path.name}.{socket.gethostname()}.{os.getpid()}")
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)
