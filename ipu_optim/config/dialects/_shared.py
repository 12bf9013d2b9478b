"""Types and readers that several dialects have in common."""

from __future__ import annotations

import msgspec
from typing_extensions import Annotated

from ipu_optim.config.section import Request, Section, Traced

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Exponent = Annotated[float, msgspec.Meta(ge=-100, le=100)]


def unless_zero(section: Section, key: str) -> Traced | None:
    """Take a setting for which 0 means off."""
    return section.take(key) if section[key] else None


def passed_total(request: Request) -> Traced | None:
    """Return the run's length if the caller gave it, which wins over the config's."""
    return Traced(request.total_steps, ()) if request.total_steps else None
