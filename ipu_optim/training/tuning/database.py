"""The database of a study. Its URL may hold a password, and so stays out of every message."""

from __future__ import annotations

import contextlib
import random
import time
from typing import Any, Iterator

from ipu_optim.errors import ConfigError
from ipu_optim.training.errors import TrainingError

try:
    import optuna
    import sqlalchemy.exc
except ImportError as error:
    raise TrainingError("Tuning needs Optuna. Install this package's tune extra, or optuna itself.") from error

_ERRORS = (sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError)
_ATTEMPTS = 10


@contextlib.contextmanager
def opened(url: str) -> Iterator[Any]:
    """Yield Optuna's storage. If the database fails inside the block, say so in one message."""
    storage = _open(url)
    try:
        yield storage
    except _ERRORS as error:
        fix = "Once it works again, run the same command: an unfinished trial goes on from its checkpoint."
        raise TrainingError(f"The study's database has failed: {_cause(error, url)}. {fix}") from None
    finally:
        storage.engine.dispose()


def _open(url: str) -> Any:
    attempt = 0
    while True:
        attempt += 1
        try:
            # A server may drop a connection that is idle for as long as a trial trains.
            return optuna.storages.RDBStorage(url, engine_kwargs={"pool_pre_ping": True})
        except (ImportError, *_ERRORS) as error:
            # Processes that start together race to create the tables. Other errors come before any statement.
            if attempt == _ATTEMPTS or not any(getattr(each, "statement", None) for each in _chain(error)):
                fix = "Check tune.storage, and that the database's driver is installed."
                raise ConfigError(f"The study's database cannot be opened: {_cause(error, url)}. {fix}") from None
        time.sleep(random.SystemRandom().uniform(0, 0.1 * attempt))  # Not seeded, so that they fall out of step.


def _chain(error: BaseException) -> list[BaseException]:
    return [error, *(_chain(error.__cause__) if error.__cause__ else ())]


def _cause(error: BaseException, url: str) -> str:
    return str(_chain(error)[-1]).partition("\n")[0].replace(url, "the URL")
