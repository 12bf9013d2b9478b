"""The config formats that are understood. Each module or package has the same three members:

- `recognises(data)`: how well a mapping fits this dialect.
- `translate(section, request)`: the native form. Values that come from the user's keys are `Traced`, and None
  stands for an option that is not set.
- `SETTINGS`: the top-level keys that hold single settings, with their types and the app's defaults.
"""

from __future__ import annotations

from typing import Any

from ipu_optim.config.dialects import (
    deepmd,
    graphcore_bert,
    graphcore_bert_tf2,
    graphcore_cnns,
    graphcore_cnns_tf2,
    graphcore_conformer,
    keras,
    model_garden,
    native,
    returnn,
)

DIALECTS: dict[str, Any] = {
    module.__name__.rpartition(".")[2]: module
    for module in (
        native,
        keras,
        model_garden,
        graphcore_cnns_tf2,
        graphcore_bert_tf2,
        graphcore_cnns,
        graphcore_bert,
        graphcore_conformer,
        deepmd,
        returnn,
    )
}
