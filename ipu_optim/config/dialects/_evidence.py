"""How well a mapping fits a dialect. Programs share many keys, so one that is common proves nothing."""

from __future__ import annotations

import difflib
import enum
import re
from typing import Any, Collection, Mapping

from ipu_optim.config.document import find_key, is_comment, normalize_key

_OF_THE_UPDATE = re.compile(
    r"optimi[sz]er|learning_?rate|warm_?up|decay|momentum|schedule|accum|clip|loss_?scal"
    r"|(^|_)(b?lr|betas?\d?|eps(ilon)?|ga|wd|opt(im)?)(_|$)"
)
_OF_THE_MODEL = re.compile(r"pipeline_schedule|(norm|proxy)_eps|^bn_|optimizer_state_off")


class Fit(enum.IntEnum):
    NO = 0
    LIKELY = 1
    """It has common keys of the program, and nothing that speaks for another."""
    SURE = 2
    """It has keys that only this program uses."""


def has_any(data: Any, *keys: str) -> bool:
    return isinstance(data, Mapping) and any(find_key(data, key) in data for key in keys)


def is_flat_app(data: Mapping[Any, Any], *signs: str) -> bool:
    """Whether `data` has one of an app's keys, and not as a slip in a native config, which names its rate."""
    return has_any(data, *signs) and not has_any(data, "learning_rate", "outputs")


def concerns_the_update(key: str) -> bool:
    """Whether a key's name suggests that an optimizer should read it."""
    return bool(_OF_THE_UPDATE.search(key)) and not _OF_THE_MODEL.search(key)


def by_common_keys(
    data: Mapping[Any, Any], settings: Collection[str], others: Collection[str] = (), *, names_optimizer: bool
) -> Fit:
    """Judge a mapping that has only common keys of a program, by the keys that the program lacks.

    Args:
        settings: The program's keys that the dialect reads.
        others: Its keys for the model and the data.
        names_optimizer: Whether `data` chooses an optimizer. It may then have keys of the user's own as well.
    """
    keys = {normalize_key(key) for key in data if not is_comment(key)}
    known, unknown = keys.intersection(settings), keys.difference(settings, others)
    if len(known) < 2 and known != keys:
        return Fit.NO
    absent = [key for key in settings if key not in keys]
    telling = filter(concerns_the_update, unknown) if names_optimizer else unknown
    only_slips = all(difflib.get_close_matches(key, absent, 1, 0.85) for key in telling)
    return Fit.LIKELY if only_slips else Fit.NO


def unread_settings(data: Mapping[Any, Any], settings: Collection[str]) -> list[str]:
    """Return the keys that seem to concern the update, and are not among a dialect's `settings`."""
    keys = (normalize_key(key) for key in data if not is_comment(key))
    return [key for key in keys if key not in settings and concerns_the_update(key)]
