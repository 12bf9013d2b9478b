"""The database of a study. Its URL may hold a password, and so stays out of every message."""

from __future__ import annotations

import contextlib
import re
import sqlite3
from pathlib import Path
from typing import Any, Iterator
from urllib.parse import unquote

from ipu_optim import passwords
from ipu_optim.errors import ConfigError
from ipu_optim.training.errors import TrainingError, is_unwritable

try:
    import optuna
    import sqlalchemy.exc
    import tenacity
except ImportError as error:
    raise TrainingError("Tuning needs Optuna and Tenacity. Install this package's tune extra.") from error

_ERRORS = (sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError)
_DELIMITERS = r"[@:/?&={}!\[\].,\s]"
"""Where SQLAlchemy, Optuna or a driver may cut a password, and then quote a piece of it as a host or an option."""


@contextlib.contextmanager
def opened(location: str | Path) -> Iterator[Any]:
    """Yield Optuna's storage for a URL, or for an SQLite file. If it fails inside the block, say so in one message."""
    storage = _open(location)
    try:
        yield storage
    except _ERRORS as error:
        fix = "Once it works again, run the same command: an unfinished trial goes on from its checkpoint."
        raise TrainingError(f"The study's database has failed: {_cause(error, location)}. {fix}") from None
    finally:
        storage.engine.dispose()


def _open(location: str | Path) -> Any:
    # A server may drop a connection that is idle for as long as a trial trains.
    engine: dict[str, Any] = {"pool_pre_ping": True}
    if isinstance(location, Path):  # No way of quoting a path in a URL suits all versions of SQLAlchemy.
        engine["creator"] = lambda: sqlite3.connect(location, check_same_thread=False)
    url = "sqlite:///unused" if isinstance(location, Path) else location
    try:
        return _retrying(optuna.storages.RDBStorage, url, engine_kwargs=engine)
    except Exception as error:  # A malformed URL raises ValueError, KeyError and more, which quote it.
        raise _refusal(_cause(error, location), location) from None


def _failed_in_a_statement(error: BaseException) -> bool:
    """Processes that start together race to create the tables. Other errors come before any statement."""
    return any(getattr(each, "statement", None) for each in _chain(error))


_retrying = tenacity.Retrying(
    retry=tenacity.retry_if_exception(_failed_in_a_statement),
    wait=tenacity.wait_random_exponential(0.05, max=1),
    stop=tenacity.stop_after_attempt(10),
    reraise=True,
)


def _refusal(cause: str, location: str | Path) -> Exception:
    problem = f"The study's database cannot be opened: {cause}."
    if is_unwritable(cause):
        return TrainingError(f"{problem} Make room on its disk, and run the same command again.")
    if isinstance(location, Path):
        return ConfigError(f"{problem} Check {location}, and that its disk has room.")
    fix = "Check tune.storage, and that the database's driver is installed."
    if any(re.search("[@{}]", password) for password in _passwords(location)):
        fix += " In a password, write @ as %40, { as %7B and } as %7D."
    return ConfigError(f"{problem} {fix}")


def _chain(error: BaseException) -> list[BaseException]:
    return [error, *(_chain(error.__cause__) if error.__cause__ else ())]


def _passwords(url: str) -> list[str]:
    without_host = re.findall(r"://[^:/@]*:(?!\d+(?:[/?]|$))([^@]*)$", url)  # It would be quoted as a bad port.
    return [*(url[start:end] for start, end in passwords.spans(url)), *without_host]


def _cause(error: BaseException, location: str | Path) -> str:
    text = str(_chain(error)[-1])
    if isinstance(location, str):
        text = text.replace(location, "the URL")
        spellings = [spelling for each in _passwords(location) for spelling in (each, unquote(each), repr(each)[1:-1])]
        pieces = {piece for each in spellings for piece in re.split(_DELIMITERS, each) if piece}
        for piece in sorted(pieces, key=len, reverse=True):
            text = re.sub(rf"(?<!\w){re.escape(piece)}(?!\w)", passwords.MASK, text)
    return text.partition("\n")[0]
