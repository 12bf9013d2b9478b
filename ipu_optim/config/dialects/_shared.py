"""Types and readers that several dialects have in common."""

from __future__ import annotations

from typing import Any, Iterable

import msgspec
from typing_extensions import Annotated

from ipu_optim.config.section import Request, Section, Traced
from ipu_optim.schema import MAY_MATCH_NOTHING

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Exponent = Annotated[float, msgspec.Meta(ge=-100, le=100)]


def apps_patterns(patterns: Iterable[str]) -> list[str]:
    """Return name patterns that come from the app and not from the user, whose model may have no such weights."""
    return [*patterns, MAY_MATCH_NOTHING]


def unless_zero(section: Section, key: str) -> Traced | None:
    """Take a setting for which 0 means off."""
    return section.take(key) if section[key] else None


def clipping_by_value_first(
    section: Section, keys: tuple[str, str, str], request: Request, program: str
) -> dict[str, Any]:
    """Translate the limits of a program that clips by value, then by each tensor's norm, then by the global norm."""
    limits = [unless_zero(section, key) for key in keys]
    by_value, by_tensor, overall = limits
    options: dict[str, Any] = dict(zip(("clip_value", "clip_tensor_norm", "clip_norm"), limits))
    for key, limit in zip(keys, (by_value, by_tensor)):
        if limit and overall and not request.options.intersection(options):
            order = f"{program} applies it before {keys[2]}, and the step here clips by the global norm first"
            section.cannot_honour(key, f"cannot be honoured: {order}.")
    if by_value and by_tensor and not request.options & {"clip_value", "clip_tensor_norm"}:
        options["clip_value_first"] = section.trace(True, *keys[:2])
    return options


def keras_clipping(section: Section, request: Request, *, is_legacy: bool) -> dict[str, Any]:
    """Up to 2.10 Keras applies every limit that is set. Later versions apply one."""
    if is_legacy:
        return clipping_by_value_first(section, ("clipvalue", "clipnorm", "global_clipnorm"), request, "Keras")
    ours = {"clipnorm": "clip_tensor_norm", "global_clipnorm": "clip_norm", "clipvalue": "clip_value"}
    stated = [key for key in ours if section[key]]
    for key in stated[1:]:
        section.warn(key, f"is not used, as in Keras 2.11 to 2.15: {stated[0]} is set too.")
    return {ours[key]: section.take(key) for key in stated[:1]}


def divide_by_time(options: dict[str, Any], section: Section) -> None:
    """Apply `decay`, with which Keras up to 2.10 divides any rate by `1 + decay * step`, to the rate in `options`."""
    rate = options["learning_rate"]
    if options["warmup"]:
        section.cannot_honour("decay", "cannot be honoured with a warm-up, which Keras would divide too.")
    else:
        schedule = rate if isinstance(rate, dict) else {"schedule": "constant", "value": rate}
        options["learning_rate"] = {**schedule, "time_decay": section.take("decay")}


def dynamic_scale_from(initial: Traced) -> dict[str, Any]:
    """Return the options of a dynamic loss scale, with bounds that leave room for its first value."""
    return {
        "initial": initial,
        "minimum": initial if initial.value < 1 else None,
        "maximum": initial if initial.value > 2**24 else None,
    }


def passed_total(request: Request) -> Traced | None:
    """Return the run's length if the caller gave it, which wins over the config's."""
    return Traced(request.total_steps, ()) if request.total_steps else None
