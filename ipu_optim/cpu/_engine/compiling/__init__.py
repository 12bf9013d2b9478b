"""The compile check: whether an IPU would compile a traced program, as far as Graphcore's source tells.

It reads TensorFlow's graph. Lowering that with stock XLA would accept ops that an IPU lacks, refuse some that it has,
and give another answer on each version.
"""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import tensorflow as tf

from ipu_optim.cpu._engine import markers, system
from ipu_optim.cpu._engine.compiling.calls import Call
from ipu_optim.cpu._engine.compiling.liveness import Liveness
from ipu_optim.cpu._engine.compiling.rules import Finding, Rules
from ipu_optim.cpu._engine.compiling.sites import Site
from ipu_optim.cpu._engine.passes.library import Library
from ipu_optim.device import ops
from ipu_optim.device.memory import Offloading
from ipu_optim.errors import ConfigError, listed, suggest

VARIABLE = "IPU_OPTIM_COMPILE_CHECK"
_CHOICES = ("on", "off")
_NOT_BUILT_UNDER_XLA = ("assert_broadcastable", "_SliceGrad")
"""These functions of TensorFlow's build other ops when they are traced for XLA, which all compile."""


class Problem(NamedTuple):
    error: str | None
    """The class in `tf.errors` that an IPU raises, or None if it may compile."""
    message: str


def is_on() -> bool:
    choice = os.environ.get(VARIABLE, "").strip().lower() or "on"
    if choice not in _CHOICES:
        problem = f"choose on or off.{suggest(choice, _CHOICES)}"
        raise ConfigError(f"{VARIABLE} is {choice!r}: {problem}", key=VARIABLE, value=choice, problem=problem)
    return choice == "on"


def declare_offloading(options: Offloading) -> None:
    """Leave these for `verdict`, since the system that decides on them may not be configured yet."""
    if is_on():
        markers.declare(offloading=[options, system.state.has_run])


def problems(library: Library, traced: tf.Graph, *, in_session: bool = False) -> list[Problem]:
    """Return one problem for each line and reason. `traced` is the graph of the library's main function."""
    if not is_on():
        return []

    def is_pruned(call: Call, node: Any) -> bool:
        """A session drops an op such as `tf.print` unless it is asked for. A stage keeps it, as any function does."""
        if not in_session or ops.kernels().get(node.op, True) is not None:
            return False
        return not any(each.is_inlined for each in call.chain())

    main, liveness = Call.of(library), Liveness(is_pruned)
    grouped: dict[tuple[ops.Objection, str, str], list[tuple[Finding, Site]]] = {}
    for finding in Rules(traced).findings(main):
        call, node, objection, _ = finding
        site = Site(call, node)
        is_exempt = site.is_the_fallbacks or site.is_under(_NOT_BUILT_UNDER_XLA)
        if objection in _OF_THE_PROGRAM or (not is_exempt and liveness.is_live(call, node)):
            grouped.setdefault((objection, site.place, site.line), []).append((finding, site))
    forward = {key[0] for key, found in grouped.items() if not found[0][1].is_backward}
    return [
        Problem(objection.error, _message([finding for finding, _ in found], place, line))
        for (objection, place, line), found in grouped.items()
        if not (found[0][1].is_backward and objection in forward)  # Mending the op mends its gradient.
    ]


_OF_THE_PROGRAM = (ops.SECOND_INFEED, ops.SECOND_READ, ops.SECOND_BACKWARD_PASS)


def _message(findings: list[Finding], place: str, line: str) -> str:
    kinds = dict.fromkeys(f"{finding.node.op}{_dtypes(finding)}" for finding in findings)
    where = (f" in {place}" if place else "") + (f" at {line}" if line else "")
    objection, name = findings[0].objection, findings[0].node.name
    return f"{listed(list(kinds), 4)}{where} (node {name!r}): {objection.reason} {objection.instead}"


def _dtypes(finding: Finding) -> str:
    op = finding.call.op(finding.node)
    tensors = [*op.inputs[:1], *op.outputs[:1]] if op else []
    names = (
        [finding.dtype]
        if finding.dtype
        else [x.dtype.name for x in tensors if x.dtype not in (tf.resource, tf.variant)]
    )
    return f" of {names[0]}" if names else ""
