"""Our own format: the options of a factory, and `optimizer` for its name."""

from __future__ import annotations

from typing import Any, Mapping

from ipu_optim.config.dialects._shared import has_any
from ipu_optim.config.document import fold
from ipu_optim.config.section import Declaration, Request, Section

SETTINGS: Declaration = {}
SECTIONS = ("task", "trainer", "tune")
"""These belong to the training commands."""

_RECORDS = ("learning_rate", "warmup", "loss_scale", "moving_average")


def recognises(data: Mapping[Any, Any]) -> bool:
    return has_any(data, "optimizer", "learning_rate")


def translate(config: Section, request: Request) -> dict[str, Any]:
    options = {}
    for key in map(fold, config.data):
        value = config.raw(key)
        if key in _RECORDS and isinstance(value, dict):
            record = config.section(key)
            options[key] = {name: record.trace(record.raw(name), name) for name in map(fold, value)}
        else:
            options[key] = value if key in SECTIONS else config.trace(value, key)
    return options
