"""Makes a failed assertion an `InternalError`, as on an IPU. Its message is kept, which an IPU does not show."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import host, markers, notes
from ipu_optim.cpu._engine.passes import editing, op_kinds
from ipu_optim.cpu._engine.passes.library import Library


def run(library: Library) -> Library:
    def edit(editor: editing.Editor) -> None:
        for node in filter(_is_the_programs, editor.nodes):
            _replace(editor, node)

    return editing.rewrite(library, _is_the_programs, edit) if any(map(_is_the_programs, library.nodes())) else library


def _is_the_programs(node: Any) -> bool:
    return bool(node.op == "Assert" and markers.OWN_CHECK not in node.name)


def _replace(editor: editing.Editor, node: Any) -> None:
    """The node stays, so that whatever waits for it still does. Its condition now raises before it can be false."""
    (condition, *data), (_, *dtypes) = zip(*op_kinds.inputs(node))
    template = f"The assertion {node.name} failed:{' {}' * len(data)}"
    message = editor.add("StringFormat", data, node, T=dtypes, template=template.encode(), placeholder=b"{}")
    node.input[0] = editor.add(
        "StatefulPartitionedCall",
        [condition, message, *node.input[1 + len(data) :]],
        node,
        Tin=[tf.bool, tf.string],
        Tout=[tf.bool],
        f=editor.use(_checking()),
        **{notes.HELPER: b"true"},
    )


@functools.lru_cache(maxsize=None)
def _checking() -> Library:
    def checking(condition: tf.Tensor, message: tf.Tensor) -> tf.Tensor:
        def fail() -> tf.Tensor:
            failed = host.fail_internally(lambda text: text.decode(errors="replace"), message)
            notes.put_on_op(failed.op, notes.HELPER, True)
            with tf.control_dependencies([failed]):
                return tf.identity(True)

        return tf.compat.v1.cond(condition, lambda: tf.identity(True), fail, name=_compat.LASTING)

    return Library.traced(checking, [tf.TensorSpec(None, tf.bool), tf.TensorSpec([], tf.string)], lasting=True)
