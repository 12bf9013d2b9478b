"""The config formats that are understood. Each module or package has the same three members:

- `recognises(data)`: whether a mapping is in this dialect.
- `translate(section, request)`: the native form. Values that come from the user's keys are `Traced`, and None
  stands for an option that is not set.
- `SETTINGS`: the top-level keys that hold single settings, with their types and the app's defaults.
"""

from __future__ import annotations

from typing import Any, Mapping

from ipu_optim.config.dialects import (
    deepmd,
    graphcore_bert,
    graphcore_cnns,
    graphcore_conformer,
    model_garden,
    native,
    returnn,
)

DIALECTS: dict[str, Any] = {
    module.__name__.rpartition(".")[2]: module
    for module in (deepmd, returnn, model_garden, graphcore_bert, graphcore_cnns, graphcore_conformer, native)
}


def recognise(data: Mapping[Any, Any]) -> str | None:
    """Return the name of the first dialect that `data` shows signs of."""
    return next((name for name, dialect in DIALECTS.items() if dialect.recognises(data)), None)
