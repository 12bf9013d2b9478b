"""Counts, for each op, the float16 results that overflowed and those that were flushed to zero."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np
import tensorflow as tf

from ipu_optim.cpu._engine import host, replica_state


class Site(NamedTuple):
    place: str
    """The stage, or another part of a pipeline. It is empty outside one."""
    name: str
    op: str


_collected: list[dict[Site, Any]] = []
_lock = threading.Lock()


@contextlib.contextmanager
def collecting() -> Iterator[dict[Site, Any]]:
    """Count in the programs that are traced inside, which takes time. Each site has its overflowed, flushed and all."""
    _collected.append({})
    try:
        yield _collected[-1]
    finally:
        _collected.pop()


def new() -> Tally | None:
    return Tally(_collected[-1]) if _collected else None


class Tally:
    """One program's counts. They are the rows of a variable during a run, and then go to the host."""

    def __init__(self, collected: dict[Site, Any]) -> None:
        self._collected = collected
        self._sites: list[Site] = []

    def row(self, place: str | None, name: str, op: str) -> int:
        self._sites.append(Site(place or "", name, op))
        return len(self._sites) - 1

    def around(self, call: Callable[[tf.Tensor], list[tf.Tensor]]) -> list[tf.Tensor]:
        """Call a program with the variable's handle, and return its results."""
        spec = tf.TensorSpec([len(self._sites), 3], tf.int64)
        handle = replica_state.hidden_variable(spec)
        with tf.control_dependencies([replica_state.assign(handle, tf.zeros(spec.shape, spec.dtype))]):
            results = call(handle)
        with tf.control_dependencies(list(map(tf.identity, results))):  # Waiting for a call awaits only its effects.
            host.run(self._add, replica_state.read(handle, spec))
        return results

    def _add(self, rows: np.ndarray) -> None:
        with _lock:
            for site, counts in zip(self._sites, rows):
                self._collected[site] = self._collected.get(site, 0) + counts
