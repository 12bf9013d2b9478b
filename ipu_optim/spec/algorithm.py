"""A registered optimizer: its builder, and the options that the builder's signature declares."""

from __future__ import annotations

import inspect
import re
from dataclasses import dataclass
from typing import Any, Callable

import tensorflow as tf
from typing_extensions import get_type_hints

from ipu_optim import schema
from ipu_optim.spec import changing
from ipu_optim.spec.options import Options

Builder = Callable[..., tf.compat.v1.train.Optimizer]

DECAY_OPTIONS = ("weight_decay", "exclude_from_weight_decay")
"""A builder that has these parameters is given the common options, and decays the weights itself."""
_RESERVED = ("optimizer", "dialect", "key", "base", "ignore")


@dataclass(frozen=True, eq=False)
class Algorithm:
    name: str
    builder: Builder
    own_options: tuple[schema.Option, ...]
    decay_options: tuple[str, ...]

    @classmethod
    def of(cls, name: str, builder: Builder) -> Algorithm:
        return cls(name, builder, *_inspect(name, builder))

    @property
    def decays(self) -> bool:
        return "weight_decay" in self.decay_options

    @property
    def all_options(self) -> tuple[schema.Option, ...]:
        """The rate, the algorithm's own options, and the other common ones."""
        rate, *common = schema.options_of(Options)
        return (rate, *self.own_options, *common)


def _inspect(name: str, builder: Builder) -> tuple[tuple[schema.Option, ...], tuple[str, ...]]:
    """Return a builder's own options, and the common ones that it takes over."""
    parameters = list(inspect.signature(builder).parameters.values())
    if not parameters or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
        raise TypeError(f"The builder of {name!r} must take the learning rate, then each option by its name.")
    hints = get_type_hints(builder, include_extras=True) if inspect.isfunction(builder) else {}
    docs = dict(re.findall(r"^ {4}(\w+): (.*(?:\n {5,}.*)*)", inspect.getdoc(builder) or "", re.MULTILINE))
    taken = {*_RESERVED, *(o.name for o in schema.options_of(Options))}
    own = []
    for p in parameters[1:]:
        if p.name == "weight_decay" and p.default not in (p.empty, 0):
            raise TypeError(f"weight_decay is a common option, 0 unless set. Remove its default in {name!r}.")
        if p.name in DECAY_OPTIONS:
            continue
        if p.name in taken:
            raise TypeError(f"{p.name} is an option of every factory. Rename it in the builder of {name!r}.")
        inferred = type(p.default) if isinstance(p.default, (bool, float, str)) else Any
        doc = " ".join(docs.get(p.name, "").split())
        own.append(changing.if_annotated(schema.Option(p.name, hints.get(p.name, inferred), p.default, doc)))
    return tuple(own), tuple(p.name for p in parameters if p.name in DECAY_OPTIONS)
