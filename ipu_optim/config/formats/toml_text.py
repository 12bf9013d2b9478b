"""TOML. Its parser reports no positions, so only a syntax error has a line."""

from __future__ import annotations

import re
from typing import Any

import msgspec
import tomli

from ipu_optim.config.document import Place, too_deep
from ipu_optim.schema import brief


def parse(text: str, source: str) -> Any:
    try:
        return msgspec.to_builtins(tomli.loads(text)) or None  # Dates become text, as in JSON.
    except RecursionError:
        too_deep(Place(source))
    except tomli.TOMLDecodeError as error:
        lines = text.rstrip("\n").split("\n")
        number = min(error.lineno, len(lines))
        place, found = Place(source, number), brief(lines[number - 1].strip())
        if re.match("Cannot (overwrite|declare)|Duplicate", error.msg):
            place.fail(f"{found} sets a key twice. Keep one of them.")
        place.fail(f"this is not valid TOML: {error.msg[0].lower()}{error.msg[1:]}, in {found}.")
    except ValueError:
        Place(source).fail("it has a number with too many digits. Shorten it.")
