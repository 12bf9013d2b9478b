"""Keeping the workers of a run in agreement. With one worker, all of this is trivial."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Sequence

import numpy as np

from ipu_optim import _compat
from ipu_optim.errors import WorkerError
from ipu_optim.replicas.workers import Workers
from ipu_optim.training.errors import TrainingError


def gathered(workers: Workers, numbers: Sequence[int]) -> np.ndarray:
    """Return each worker's whole numbers as a row, the chief's first."""
    rows = np.zeros((workers.count, len(numbers)))
    rows[workers.index] = numbers
    return np.rint(workers.mean(rows) * workers.count).astype(np.int64)


@contextlib.contextmanager
def as_the_chief_has(workers: Workers, variables: Sequence[Any]) -> Iterator[None]:
    """Give these variables the chief's values inside the block, and each worker's own back afterwards."""
    borrowed = [] if workers.is_chief else variables
    own = _compat.read_values(borrowed)
    workers.broadcast(variables)
    yield
    _compat.load_values(borrowed, own)


@contextlib.contextmanager
def together(workers: Workers) -> Iterator[None]:
    """Wait for all workers at the end of the block. If it fails on one, it fails on all, with no timeout."""
    try:
        yield
    except WorkerError:
        raise
    except Exception:
        with contextlib.suppress(Exception):  # The first error is the one to tell of.
            gathered(workers, [1])
        raise
    failed = np.flatnonzero(gathered(workers, [0]))
    if failed.size:
        raise TrainingError(f"Worker {workers.index} stops because worker {failed[0]} has failed. See its error.")
