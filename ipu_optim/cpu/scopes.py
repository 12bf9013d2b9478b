"""Scopes that choose a device, an IPU within it, or a rounding mode."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import tensorflow as tf

from ipu_optim.cpu._engine import arguments, arithmetic, markers, notes, program, system, uncompiled


@contextlib.contextmanager
def ipu_scope(device: str) -> Iterator[None]:
    """Place programs on a device such as `/device:IPU:0`, and make their variables resource variables."""
    ordinal = system.ordinal_of(device)
    if ordinal is not None and program.is_tracing():
        markers.declare(ordinal=ordinal)
    watched = ordinal is not None and not program.is_tracing() and arithmetic.is_the_ipus()
    watch = uncompiled.watching_float16() if watched else contextlib.nullcontext()
    token = system.scoped_ordinal.set(ordinal)
    try:
        with tf.compat.v1.variable_scope("", use_resource=True), watch:
            yield
    finally:
        system.scoped_ordinal.reset(token)


@contextlib.contextmanager
def ipu_shard(index: Any) -> Iterator[None]:
    """Place ops on one IPU of each replica. Here that only counts towards the IPUs that a replica needs."""
    ipus = [int(each) for each in arguments.flattened(index)]
    markers.declare(highest_ipu=max(0, *ipus))
    with notes.scope(notes.SHARD, ipus):
        yield


@contextlib.contextmanager
def stochastic_rounding(override: bool) -> Iterator[None]:
    """Turn stochastic rounding on or off for the ops inside, whatever `esr` says. It needs the IPU's arithmetic."""
    with notes.scope(notes.STOCHASTIC, bool(override)):
        yield
