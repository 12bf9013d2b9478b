"""Makes one cast of two, as Graphcore's compiler does: to float16 and straight back neither rounds nor saturates."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim.cpu._engine.passes import editing
from ipu_optim.cpu._engine.passes.library import Library
from ipu_optim.cpu._engine.passes.op_kinds import HALF


def run(library: Library) -> Library:
    return editing.rewrite(library, _narrows, _merge) if any(map(_narrows, library.nodes())) else library


def _narrows(node: Any) -> bool:
    return bool(
        node.op == "Cast" and node.attr["DstT"].type == HALF and tf.as_dtype(node.attr["SrcT"].type).is_floating
    )


def _merge(editor: editing.Editor) -> None:
    narrowing = {f"{node.name}:y:0": node for node in editor.nodes if _narrows(node)}
    for node in editor.nodes:
        if node.op == "Cast" and node.input[0] in narrowing:
            first = narrowing[node.input[0]]
            node.input[:] = [*first.input, *node.input[1:]]
            node.attr["SrcT"].type = first.attr["SrcT"].type
