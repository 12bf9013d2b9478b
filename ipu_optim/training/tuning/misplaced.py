"""Bringing home a study that version 0.1 stored outside its folder.

That version put the folder's path into a URL as it was. So the path ended at a `?`, lost one of two braces, and with
SQLAlchemy 2.1 had escapes such as `%41` decoded.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
from pathlib import Path
from urllib.parse import unquote

from ipu_optim.training.errors import TrainingError
from ipu_optim.training.storage.files import written_whole


def fetch(database: Path, study: str) -> Path | None:
    """If the folder has been tuned in and lacks its database, copy that in, and return where it was.

    The old file stays, since `what?1` and `what?2` shared one.
    """
    if database.exists() or not any((database.parent / name).exists() for name in ("trials", "best.yaml")):
        return None
    cut = str(database).replace("{{", "{").replace("}}", "}").partition("?")[0]
    for old in map(Path, (cut, unquote(cut))):
        if old.is_file() and _holds(old, study):
            _copy(old, database)
            return old
    return None


def _holds(path: Path, study: str) -> bool:
    with contextlib.closing(sqlite3.connect(path)) as connection:
        try:
            return bool(connection.execute("SELECT 1 FROM studies WHERE study_name = ?", [study]).fetchone())
        except sqlite3.DatabaseError as error:
            if str(error).startswith(("no such", "file is not a database")):
                return False
            raise TrainingError(f"{path} may hold this folder's study, and cannot be read: {error}.") from error


def _copy(old: Path, new: Path) -> None:
    # A link replaces nothing: another process may have been first, and have added trials.
    with contextlib.suppress(FileExistsError), written_whole(new, publish=os.link) as partial:
        try:
            with contextlib.closing(sqlite3.connect(old)) as source, contextlib.closing(sqlite3.connect(partial)) as to:
                source.backup(to)
        except sqlite3.Error as error:
            raise TrainingError(f"The study in {old} could not be copied to {new}: {error}.") from error
