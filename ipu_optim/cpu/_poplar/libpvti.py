"""PopVision's trace instrumentation, which records nothing here."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, NamedTuple, TypeVar

_Function = TypeVar("_Function")


class TraceChannel(NamedTuple):
    name: str


def createTraceChannel(name: str) -> TraceChannel:
    return TraceChannel(name)


class Tracepoint(contextlib.nullcontext):
    """Marks a span of time: as a context manager, or from `begin` to `end`."""

    def __init__(self, channel: TraceChannel, label: str, *metadata: Any) -> None:
        super().__init__(self)

    @staticmethod
    def begin(channel: TraceChannel, label: str, *metadata: Any) -> None:
        pass

    end = event = begin


def instrument_fn(channel: TraceChannel) -> Callable[[_Function], _Function]:
    return lambda function: function
