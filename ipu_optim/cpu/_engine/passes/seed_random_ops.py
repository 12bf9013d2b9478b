"""Lets the device's seed decide what random ops draw, as on an IPU, where one generator serves them all.

Each becomes its stateless twin, seeded with the replica's key and a number of its own.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim.cpu._engine.passes import editing, hand_down
from ipu_optim.cpu._engine.passes.library import Library

_TWINS = {
    "RandomUniform": ("StatelessRandomUniform", 1),
    "RandomUniformInt": ("StatelessRandomUniformInt", 1),
    "RandomStandardNormal": ("StatelessRandomNormal", 1),
    "TruncatedNormal": ("StatelessTruncatedNormal", 1),
    "Multinomial": ("StatelessMultinomial", 2),
}
"""With the position of the seed among the twin's operands."""


def has_twin(node: Any) -> bool:
    return node.op in _TWINS


def stated_seeds(library: Library) -> list[int]:
    """Return the seeds that TensorFlow gave the random ops. It gives two zeros to an op that has none."""
    seeds = (node.attr[key].i for node in library.nodes() if has_twin(node) for key in ("seed", "seed2"))
    return [seed % 2**64 for seed in seeds if seed]


def run(library: Library) -> Library:
    numbers = hand_down.odd_numbers("random ops")

    def edit(editor: editing.Editor) -> None:
        for node in filter(has_twin, editor.nodes):
            parts = [hand_down.placeholder(editor, hand_down.Value.OWN_KEY), editor.constant(next(numbers), tf.int32)]
            if node.op == "RandomUniformInt":
                node.attr["dtype"].type = node.attr["Tout"].type
            node.op, position = _TWINS[node.op]
            node.input.insert(position, editor.add("Pack", parts, node, N=2, T=tf.int32))
            node.attr["Tseed"].type = tf.int32.as_datatype_enum
            for key in {"seed", "seed2", "Tout"} & set(node.attr):
                del node.attr[key]

    return editing.rewrite(library, has_twin, edit) if any(map(has_twin, library.nodes())) else library
