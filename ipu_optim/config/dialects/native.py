"""Our own format: the options of a factory, and `optimizer` for its name."""

from __future__ import annotations

from typing import Any, Mapping

from ipu_optim.config.dialects._evidence import has_any
from ipu_optim.config.document import normalize_key
from ipu_optim.config.section import Declaration, Request, Section, Traced

SETTINGS: Declaration = {}
SECTIONS = ("task", "trainer", "tune")
"""These belong to the training commands."""

_RECORDS = ("learning_rate", "warmup", "loss_scale", "moving_average")


def recognises(data: Mapping[Any, Any]) -> bool:
    """Whether `data` may be native. That takes the factories to decide, and the other dialects come first."""
    return has_any(data, "optimizer", "learning_rate")


def translate(config: Section, request: Request) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key in map(normalize_key, config.data):
        value = config.raw(key)
        if isinstance(value, dict) and key not in SECTIONS and (key in _RECORDS or has_any(value, "schedule")):
            record = config.section(key)
            options[key] = {name: _as_written(record, name) for name in map(normalize_key, value)}
        elif key == "groups" and isinstance(value, list):
            options[key] = Traced([_respelled(group, config) for group in value], (config.origin(key),))
        else:
            options[key] = value if key in SECTIONS else _as_written(config, key)
    return options


def _respelled(group: Any, config: Section) -> Any:
    """Normalize the keys of a group, and of its schedules."""
    if not isinstance(group, dict):
        return group
    result = {}
    for key, value in group.items():
        if normalize_key(key) in result:
            config.origin("groups").place.fail(f"groups: {normalize_key(key)} is set twice in a group. Keep one.")
        is_schedule = isinstance(value, dict) and has_any(value, "schedule")
        result[normalize_key(key)] = _respelled(value, config) if is_schedule else value
    return result


def _as_written(section: Section, key: str) -> Traced:
    """The factory checks native options, null included."""
    return Traced(section.raw(key), (section.origin(key),))
