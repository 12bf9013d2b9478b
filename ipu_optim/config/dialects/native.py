"""Our own format: the options of a factory, and `optimizer` for its name."""

from __future__ import annotations

from typing import Any, Mapping

from ipu_optim.config.dialects._shared import has_any
from ipu_optim.config.document import normalize_key
from ipu_optim.config.section import Declaration, Request, Section, Traced

SETTINGS: Declaration = {}
SECTIONS = ("task", "trainer", "tune")
"""These belong to the training commands."""

_RECORDS = ("learning_rate", "warmup", "loss_scale", "moving_average")


def recognises(data: Mapping[Any, Any]) -> bool:
    return has_any(data, "optimizer", "learning_rate")


def translate(config: Section, request: Request) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key in map(normalize_key, config.data):
        value = config.raw(key)
        if key in _RECORDS and isinstance(value, dict):
            record = config.section(key)
            options[key] = {name: _as_written(record, name) for name in map(normalize_key, value)}
        else:
            options[key] = value if key in SECTIONS else _as_written(config, key)
    return options


def _as_written(section: Section, key: str) -> Traced:
    """The factory checks native options, null included."""
    return Traced(section.raw(key), (section.origin(key),))
