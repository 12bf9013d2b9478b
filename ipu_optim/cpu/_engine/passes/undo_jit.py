"""Lets nested `jit_compile` functions run op by op: a CPU cannot compile a feed, and no pass reaches compiled code."""

from __future__ import annotations

import copy
from typing import Any, Callable

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine.passes import editing, op_kinds, seed_random_ops
from ipu_optim.cpu._engine.passes.library import Contains, Library


def where_needed(library: Library) -> Library:
    """Do so for each function that holds a feed, or a random op that the device's seed must reach."""
    holds_feed, draws = Contains(library, _is_feed), Contains(library, seed_random_ops.has_twin)
    needs_xla = Contains(library, _needs_xla)
    opened = _undo(library, lambda node: holds_feed(node) or (draws(node) and not needs_xla(node)))
    return library if opened is library else editing.rewrite(opened, _is_feed, lambda _: None)


def everywhere(library: Library) -> Library:
    """Do so for all functions, but for those that hold an op that only XLA has."""
    needs_xla = Contains(library, _needs_xla)
    return _undo(library, lambda node: not needs_xla(node))


def _undo(library: Library, is_chosen: Callable[[Any], bool]) -> Library:
    """The functions keep their names, and the graph its old definitions of them, until a pass rewrites them."""

    def concerns(node: Any) -> bool:
        return _compat.is_compiled(node) and is_chosen(node)

    if not any(map(concerns, library.nodes())):
        return library
    opened = Library(copy.deepcopy(dict(library.functions)), library.main)
    for node in filter(concerns, opened.nodes()):
        _compat.set_uncompiled(node)
    return opened


def _is_feed(node: Any) -> bool:
    return node.op in op_kinds.FEEDS


def _needs_xla(node: Any) -> bool:
    return bool(node.op.startswith("Xla"))
