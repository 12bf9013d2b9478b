"""Scopes that choose a device, an IPU within it, or a rounding mode."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import tensorflow as tf

from ipu_optim.cpu._engine import arguments, markers, program, system


@contextlib.contextmanager
def ipu_scope(device: str) -> Iterator[None]:
    """Place programs on a device such as `/device:IPU:0`, and make their variables resource variables."""
    ordinal = system.ordinal_of(device)
    if ordinal is not None and program.is_tracing():
        markers.declare(ordinal=ordinal)
    token = system.scoped_ordinal.set(ordinal)
    try:
        with tf.compat.v1.variable_scope("", use_resource=True):
            yield
    finally:
        system.scoped_ordinal.reset(token)


@contextlib.contextmanager
def ipu_shard(index: Any) -> Iterator[None]:
    """Place ops on one IPU of each replica. Here that only counts towards the IPUs that a replica needs."""
    markers.declare(highest_ipu=max(0, *map(int, arguments.flattened(index))))
    yield


@contextlib.contextmanager
def stochastic_rounding(override: bool) -> Iterator[None]:
    """Accepted so that programs run. A CPU always rounds to nearest."""
    yield
