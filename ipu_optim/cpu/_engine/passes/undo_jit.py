"""Lets nested `jit_compile` functions run op by op: a CPU cannot compile a feed, and no pass reaches compiled code."""

from __future__ import annotations

import copy
from typing import Any

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine.passes import editing, op_kinds
from ipu_optim.cpu._engine.passes.library import Contains, Library


def around_feeds(library: Library) -> Library:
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


def everywhere(library: Library) -> Library:
    """Let the functions that XLA would compile run op by op, unless they hold an op that only XLA has.

    This reaches only those that a later pass edits. The rest keep their names, and with them their old definitions.
    """
    needs_xla = Contains(library, lambda node: node.op.startswith("Xla"))
    copies = copy.deepcopy(dict(library.functions))
    for node in Library(copies, library.main).nodes():
        if _compat.is_compiled(node) and not needs_xla(node):
            _compat.set_uncompiled(node)
    return Library(copies, library.main)


def _is_feed(node: Any) -> bool:
    return node.op in op_kinds.FEEDS
