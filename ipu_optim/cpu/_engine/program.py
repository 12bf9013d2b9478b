"""A traced program, bound to the configured system."""

from __future__ import annotations

import warnings
import weakref
from typing import Any, Callable, Sequence

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.cpu._engine import functions, host, markers, replica_state, system, uncompiled, verdict
from ipu_optim.cpu._engine.passes import lockstep
from ipu_optim.cpu._engine.passes.drift import Drift
from ipu_optim.cpu._engine.passes.library import Library
from ipu_optim.errors import IpuWarning

_IS_PROGRAM = "_ipu_optim_program"
_PROGRAMS = ("ipu_optim", "programs")
"""The key of a graph's collection. One that is not a string is left out of exported graphs."""

_graphs: weakref.WeakSet[tf.Graph] = weakref.WeakSet()


def is_tracing() -> bool:
    return any(getattr(graph, _IS_PROGRAM, False) for graph in _compat.enclosing_graphs())


def run(computation: Callable[[], Any]) -> Any:
    """Run a computation as one program of the device, or as part of the program that is being traced."""
    if is_tracing():
        return computation()
    if tf.executing_eagerly():

        def eagerly() -> Any:
            return tf.nest.map_structure(lambda x: None if isinstance(x, tf.Operation) else x, run(computation))

        return tf.function(eagerly, autograph=False)()
    with _compat.explicit_graph():
        return _run_in_graph(computation)


def _run_in_graph(computation: Callable[[], Any]) -> Any:
    results: list[Any] = []

    def trace() -> list[tf.Tensor]:
        setattr(tf.compat.v1.get_default_graph(), _IS_PROGRAM, True)
        scope = tf.compat.v1.get_variable_scope()
        previous = scope.use_resource
        scope.set_use_resource(True)
        try:
            results.append(computation())
        finally:
            scope.set_use_resource(previous)
        move_to_cpu(tf.compat.v1.get_default_graph())
        leaves = tf.nest.flatten(results, expand_composites=True)
        done = functions.after([leaf for leaf in leaves if isinstance(leaf, tf.Operation)])
        return [done, *(tf.convert_to_tensor(leaf) for leaf in leaves if tf.is_tensor(leaf))]

    owner = _compat.root_graph()
    (done, *outputs) = _Program(_compat.trace("ipu_program", trace), eager=owner is None).outputs
    values = iter(outputs)

    def outside(leaf: Any) -> Any:
        return tf.group(done) if isinstance(leaf, tf.Operation) else next(values) if tf.is_tensor(leaf) else leaf

    result = tf.nest.map_structure(outside, results[0], expand_composites=True)
    for graph in _compat.enclosing_graphs():
        move_to_cpu(graph)
    return result


def current_ordinal() -> int | None:
    """Return which IPU device is selected here, if any."""
    scoped = system.scoped_ordinal.get()
    return scoped if scoped is not None else system.ordinal_of(_compat.current_device())


def expect(name: str) -> None:
    """Note an op that is replicated only within a program, if it is on an IPU but outside one."""
    ordinal = None if is_tracing() else current_ordinal()
    if ordinal is not None:
        uncompiled.note(name, ordinal)


def move_to_cpu(graph: tf.Graph) -> None:
    for op in graph.get_operations():
        if "IPU" in op.device and system.ordinal_of(op.device) is not None:
            _compat.set_device(op, "/device:CPU:0")


def configure(configuration: system.Configuration | None) -> None:
    """Change the system. Graph-mode programs are usually built first, so they are bound again."""
    system.state.configuration = configuration
    for graph in {*_graphs, tf.compat.v1.get_default_graph()}:
        if not graph.finalized:
            with graph.as_default():
                for program in graph.get_collection(_PROGRAMS):
                    program.rebind()
            move_to_cpu(graph)
    uncompiled.review(tf.compat.v1.get_default_graph())


class _Program:
    def __init__(self, traced: tf.Graph, eager: bool) -> None:
        graph = tf.compat.v1.get_default_graph()
        self._traced, self._name = traced, _compat.define(traced)
        self._library = Library.read(graph, self._name)
        self._facts = markers.facts_in(self._library.nodes())
        self._ordinal = self._facts.get("ordinal", [current_ordinal() or 0])[0]
        self._verdict = self._judge()
        if self._verdict.error and eager:  # A tf.function is traced as it first runs.
            raise getattr(tf.errors, self._verdict.error)(None, None, self._verdict.message)
        self.outputs, self._call = functions.call(self._bind(), _compat.captured(traced), traced.outputs)
        if not graph.building_function:
            graph.add_to_collection(_PROGRAMS, self)
            _graphs.add(graph)

    def _judge(self) -> verdict.Verdict:
        return verdict.judge(self._facts, system.state.configuration, self._ordinal)

    def rebind(self) -> None:
        if system.state.configuration and self._judge() != self._verdict:
            self._verdict = self._judge()
            _compat.set_callee(self._call, self._bind())

    def _bind(self) -> str:
        """Define the function that runs the program as the verdict says, and return its name."""
        bound, traced = self._verdict, self._traced
        drift = Drift(self._library, bound.replicas) if bound.replicas > 1 else None
        check = _Check(self._facts, self._ordinal, bound, self._drift_warnings(drift) if drift else [])

        def entry(*arguments: tf.Tensor) -> list[tf.Tensor]:
            gate = host.run(check)
            if bound.error:
                with tf.control_dependencies([gate]):
                    gate = host.fail(bound.error, bound.message)
            with tf.control_dependencies([gate]):
                if drift is None:
                    return functions.call(self._name, arguments, traced.outputs)[0]
                return self._call_replicas(arguments, drift)

        graph = _compat.trace("ipu_entry", entry, [functions.spec_of(tensor) for tensor in _compat.captured(traced)])
        name = _compat.define(graph)
        nodes = Library.read(tf.compat.v1.get_default_graph(), name).nodes()
        _compat.release_variables_with(name, [node for node in nodes if replica_state.is_hidden_variable(node)])
        return name

    def _call_replicas(self, arguments: Sequence[tf.Tensor], drift: Drift) -> list[tf.Tensor]:
        replicas, traced = self._verdict.replicas, self._traced
        library = lockstep.run(self._library, replicas)
        library.define(self._library)

        def call(everyone: list[tf.Tensor]) -> list[tf.Tensor]:
            return functions.call(library.main, everyone, traced.outputs)[0]

        specs = [_compat.variable_spec(tensor) for tensor in _compat.captured(traced)]
        return replica_state.call_with_copies(call, arguments, specs, replicas, drift.variables)

    def _drift_warnings(self, drift: Drift) -> list[str]:
        replicas = self._verdict.replicas
        position = {id(handle): index for index, handle in enumerate(_compat.placeholders(self._traced))}
        read = _compat.variables_read_by(self._traced)
        names = [v.name for v, handle in read if v.trainable and position[id(handle)] in drift.variables]
        found = list(self._facts.get("warn_if_replicated", ())[:1])
        if names:
            found.append(
                f"The {replicas} replicas will drift apart: each updates {', '.join(names)} from its own data, "
                "and the host only ever sees the first. Use an ipu_optim factory or CrossReplicaOptimizer, or "
                "select fewer IPUs."
            )
        if drift.meets_conditionally:
            found.append(
                "A feed or a cross-replica op lies in a branch or loop on which replicas may disagree. Reduce "
                "the condition over replicas, or pass it through cross_replica_ops.assume_equal_across_replicas."
            )
        return found


class _Check:
    """Runs before each run: refuses a binding that is out of date, and gives the warnings once."""

    def __init__(self, facts: verdict.Facts, ordinal: int, bound: verdict.Verdict, drift: list[str]) -> None:
        self._facts, self._ordinal, self._bound, self._drift = facts, ordinal, bound, drift
        self._warned: set[str] = set()

    def __call__(self) -> None:
        arguments = self._facts, system.state.configuration, self._ordinal
        now = verdict.judge(*arguments)
        if now != self._bound:
            raise ValueError(
                f"The IPU system was configured after this program was fixed. {now.message or ''} On the CPU "
                "fallback, call configure_ipu_system() before the first Session.run or the first trace."
            )
        for message in [] if now.error else [*verdict.doubts(*arguments), *self._drift]:
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, IpuWarning, stacklevel=2)
