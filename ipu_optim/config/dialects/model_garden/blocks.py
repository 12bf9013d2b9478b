"""The shape that all parts share: a `type`, and a block of that name with its settings."""

from __future__ import annotations

import re
from typing import Any

from ipu_optim.config.section import Declaration, Section, argument
from ipu_optim.schema import REQUIRED, NonNegative

FROM_BASE = (
    "Model Garden lays a file over an experiment that is defined in Python. Complete the file, or pass that "
    f"experiment's optimizer_config as {argument('base')}."
)
LABELS: Declaration = dict.fromkeys(("name", "jit_compile"), (Any, None))
AMOUNT = (NonNegative, 0)
_TYPES = re.compile(
    "sgd|adam|lamb|lars|rmsprop|adagrad|adafactor|slide|constant|stepwise|exponential|polynomial|cosine|power|linear"
)
"""The name of each type, Model Garden's own or a project's, holds one of these."""
_RENAMED = {
    "beta_1": "beta1",
    "beta_2": "beta2",
    "weight_decay_rate": "weight_decay",
    "eeta": "trust_coefficient",
    "classic_momentum": "rate_in_momentum",
    "rho": "decay",
    "learning_rate": "value",
    "initial_learning_rate": "initial",
    "end_learning_rate": "final",
    "average_decay": "decay",
}


def typed_block(part: Section, kind: str, declaration: Declaration, *, is_replaced: bool = False) -> Section:
    """Return the sub-block that `type` names. Its siblings are other types' settings, and are ignored."""
    for key in part.declare({kind: (Any, None)}).check_open().undeclared():
        if not isinstance(part.raw(key), dict):
            part.refuse(key, f"a type's settings go in a block of its name. Move it to {part.name(kind)}.")
        if part.raw(key) and not _TYPES.search(key):
            part.cannot_honour(key, f"is not read: the settings of {kind} go in {part.name(kind)}.")
    block = part.section(kind).declare({**declaration, **LABELS}).check_closed(is_replaced=is_replaced)
    absent = [block.name(key) for key, (_, default) in declaration.items() if default is REQUIRED and key not in block]
    if absent:
        block.lacks(absent, FROM_BASE)
    return block


def renamed(block: Section, declaration: Declaration) -> dict[str, Any]:
    return {_RENAMED.get(key, key): block.take(key) for key in declaration}
