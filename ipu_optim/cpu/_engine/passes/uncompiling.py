"""Keeps XLA away from the nested `jit_compile` functions that an IPU can compile and a CPU cannot."""

from __future__ import annotations

import copy
from typing import Any

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import functions
from ipu_optim.cpu._engine.passes import editing
from ipu_optim.cpu._engine.passes.library import Contains, Library


def run(library: Library) -> Library:
    """Let each function that holds a feed run op by op."""
    holds_feed = Contains(library, _is_feed)

    def is_in_the_way(node: Any) -> bool:
        return _compat.is_compiled(node) and holds_feed(node)

    if not any(map(is_in_the_way, library.nodes())):
        return library
    opened = Library(copy.deepcopy(dict(library.functions)), library.main)
    for node in filter(is_in_the_way, opened.nodes()):
        _compat.set_uncompiled(node)
    return editing.rewrite(opened, _is_feed, lambda _: None)  # The graph knows the old names, so these need new ones.


def _is_feed(node: Any) -> bool:
    return node.op in functions.INFEEDS + functions.QUEUES
