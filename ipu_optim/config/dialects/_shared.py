"""Types and tests that several dialects have in common."""

from __future__ import annotations

from typing import Any, Mapping

import msgspec
from typing_extensions import Annotated

from ipu_optim.config.document import normalize_key
from ipu_optim.config.section import Request, Section, Traced

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


def has_any(data: Mapping[Any, Any], *keys: str) -> bool:
    return any(normalize_key(key) in keys for key in data)


def is_flat_app(data: Mapping[Any, Any], *signs: str) -> bool:
    """Whether `data` has one of an app's own keys, and not as a slip in a native config, which names its rate."""
    return has_any(data, *signs) and not has_any(data, "learning_rate", "outputs")


def unless_zero(section: Section, key: str) -> Traced | None:
    """Take a setting for which 0 means off."""
    return section.take(key) if section[key] else None


def passed_total(request: Request) -> Traced | None:
    """Return the run's length if the caller gave it, which wins over the config's."""
    return Traced(request.total_steps, ()) if request.total_steps else None
